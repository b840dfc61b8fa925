// A call, as the chooser sees it, and one way to run it.
#pragma once

#include <cstdint>

#include "cuda/architecture.h"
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

  friend bool operator==(const Problem&, const Problem&) = default;
};

struct Plan {
  layout::Tiling tiling;
  layout::TileGrid grid{};
  std::int64_t blocks = 0;  // For each part.
  int parts = 1;            // Of K, which meet in scratch memory.
};

constexpr bool can_have_parts(const layout::Tiling& tiling) {
  return tiling.loop == layout::MainLoop::kMma;
}

// The scratch memory that one part takes.
constexpr std::int64_t part_bytes(std::int64_t m, std::int64_t n) {
  return m * layout::round_up<std::int64_t>(n, 2) * std::int64_t{sizeof(float)};
}

}  // namespace needlefish::cuda
