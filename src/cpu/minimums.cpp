#include "cpu/minimums.h"

#include <array>

#include "core/integers.h"

namespace needlefish::cpu {

MinimumTerms::MinimumTerms(const PackedView& weight, const Sections& sections,
                           const ColumnTables& tables, std::int64_t runs, std::int64_t pass_rows,
                           const FloatKernels& kernels, std::pmr::memory_resource* memory)
    : sections_(sections),
      slots_(weight, sections, tables, sections.positions / runs),
      kernels_(kernels),
      runs_(runs),
      pass_rows_(pass_rows),
      input_sums_(divide_up(runs, kBlockPositions) * pass_rows * kBlockPositions, memory) {}

void MinimumTerms::add(Range rows, Range panels, float* sums) const {
  alignas(kCacheLine) std::array<float, kBlockPositions * kPanelChannels> minimums;
  const std::int64_t blocks = divide_up(runs_, kBlockPositions);
  const std::int64_t block_bytes = divide_up(sections_.panel_size - sections_.zero_points, blocks);
  for (std::int64_t i = 0; i < panels.count; ++i) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      const Range runs = part_of({0, runs_}, kBlockPositions, block);
      const PanelBlock stored = slots_.block(panels.first + i, runs.first, runs.count);
      const std::byte* const ahead =
          stored.zero_points + panels.count * sections_.panel_size + block * block_bytes;
      kernels_.decode_minimums(stored, minimums.data());
      kernels_.multiply_floats(minimums.data(), runs.count, block_of(block, rows.first), rows.count,
                               sums + i * rows.count * kPanelChannels, ahead, block_bytes);
    }
  }
}

}  // namespace needlefish::cpu
