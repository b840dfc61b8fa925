#include "cpu/run_panels.h"

#include <array>
#include <numeric>

#include "core/column_plan.h"
#include "core/integers.h"

namespace needlefish::cpu {
namespace {

// As bytes, these positions of a panel take half of the smallest first-level cache.
constexpr std::int64_t kExpandedPositions = 512;

// Expanded scales are those of the block alone.
constexpr auto kOwnGroups = [] {
  std::array<std::int32_t, kExpandedPositions / kSmallestSlot> groups{};
  std::iota(groups.begin(), groups.end(), 0);
  return groups;
}();

Expand code_expansion(const Scheme& scheme, int stored_bits, const ExpansionKernels& kernels) {
  if (scheme.sparsity == Sparsity::kWeights) return bundle_expansion(scheme, kernels);
  if (looks_up_bytes(scheme)) return kernels.look_up;
  return is_narrow(stored_bits) ? kernels.widen : nullptr;
}

}  // namespace

RunPanels::RunPanels(const PackedView& weight, const Sections& sections, const ColumnTables& tables,
                     std::int64_t runs, std::int64_t rows, const ExpansionKernels& kernels)
    : sections_(sections),
      stored_(weight, sections, tables, sections.positions / runs),
      kernels_(kernels),
      expand_(code_expansion(weight.layout.info.scheme, sections.code_bits, kernels)),
      operand_bits_(multiplies_nibbles(weight.layout.info.scheme) ? 4 : 8),
      block_runs_(runs) {
  const Scheme& scheme = weight.layout.info.scheme;
  const std::int64_t run_size = sections.positions / runs;
  const bool has_blocks = run_size == weight.layout.slot_size;
  streams_ = expand_ == nullptr || (has_blocks && scheme.sparsity != Sparsity::kWeights);
  if (has_blocks && (expand_ != nullptr || has_superblocks(scheme))) {
    // The blocks of several panels then share the cache.
    const bool is_shared = rows == 1 && streams_ && expand_ != nullptr;
    block_runs_ = std::min(runs, (is_shared ? kBlockPositions : kExpandedPositions) / run_size);
  }
  if (expand_ != nullptr) {
    code_bytes_ = divide_up(block_runs_ * run_size, kCycleCodes) * operand_bits_ * kWordRowBytes;
  }
  if (has_superblocks(scheme))
    scale_bytes_ = block_runs_ * kPanelChannels * std::int64_t{sizeof(float)};
}

RunPanel RunPanels::read(Range panels, Range runs, std::byte* scratch) const {
  const std::int64_t stride = panels.first + 1 < sections_.panels ? sections_.panel_size : 0;
  const PanelBlock first = stored_.block(panels.first, runs.first, runs.count);
  RunPanel weights{.panel = first,
                   .panels = {panels.count, stride},
                   .code_stride = stride,
                   .scale_stride = stride,
                   .ahead = first.codes + stride,
                   .ahead_bytes = stride};
  PanelBlock& plain = weights.panel;
  if (plain.zero_point_kind == ZeroPoints::kMinimum) plain.zero_point_kind = ZeroPoints::kNone;
  if (scratch_bytes() == 0) return weights;

  weights.ahead_bytes = runs.count * first.slot_size * sections_.position_size;
  for (std::int64_t i = 0; i < panels.count; ++i) {
    const PanelBlock block = stored_.block(panels.first + i, runs.first, runs.count);
    std::byte* const codes = scratch + i * scratch_bytes();
    if (code_bytes_ != 0) expand_(block, codes);
    if (scale_bytes_ != 0)
      kernels_.multiply_scales(block, reinterpret_cast<float*>(codes + code_bytes_));
  }
  if (code_bytes_ != 0) {
    plain.codes = scratch;
    plain.code_bits = operand_bits_;
    weights.code_stride = scratch_bytes();
  }
  if (expand_ == kernels_.look_up) {
    plain.values = nullptr;
    plain.zero_code = kByteZero;
  }
  if (scale_bytes_ != 0) {
    plain.scales = scratch + code_bytes_;
    plain.multiplier_bits = 0;
    plain.slot_group = kOwnGroups.data();
    weights.scale_stride = scratch_bytes();
  }
  return weights;
}

}  // namespace needlefish::cpu
