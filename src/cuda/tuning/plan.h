// A call, as the chooser sees it, and one way to run it.
#pragma once

#include <cstdint>

#include "cuda/runtime/architecture.h"
#include "layout/kernel_config.h"
#include "layout/tile_grid.h"

namespace needlefish::cuda {

struct Problem {
  layout::Operands operands;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t strip_records = 0;
  int multiprocessors = 0;
  Architecture architecture;
  bool rows_split_sectors = false;  // Whether rows of x start in the middle of 32 bytes.
  int experts = 0;                  // The experts that share the M rows, if it is grouped.
  bool is_invariant = false;        // Whether a row must get the same bits at every M.

  friend bool operator==(const Problem&, const Problem&) = default;
};

struct Plan {
  layout::Tiling tiling;
  layout::TileGrid grid{};  // With experts, it has the likely number of runs of tokens.
  std::int64_t blocks = 0;  // The thread blocks of each part.
  int parts = 1;            // The parts of a split-K that is reduced through scratch memory.
};

constexpr bool can_have_parts(const layout::Tiling& tiling, const layout::Operands& operands) {
  return tiling.loop == layout::MainLoop::kMma && !operands.is_grouped &&
         !transposes_output(operands.format);
}

// The scratch memory that the accumulators of one split-K part take.
constexpr std::int64_t part_bytes(std::int64_t m, std::int64_t n) {
  return m * layout::round_up<std::int64_t>(n, 2) * std::int64_t{sizeof(float)};
}

}  // namespace needlefish::cuda
