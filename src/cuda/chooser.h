// Chooses how to run a call, from a model of the machine. Pure functions: nothing here is timed.
#pragma once

#include <cstdint>

#include "layout/kernel_config.h"
#include "layout/tile_grid.h"

namespace needlefish::cuda {

struct Problem {
  layout::RecordFormat format;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t strip_records = 0;
  int multiprocessors = 0;
};

struct Plan {
  layout::Tiling tiling;
  layout::TileGrid grid{};
  std::int64_t blocks = 0;
};

// Cuts the problem into tiles of this tiling.
Plan plan_with(const layout::Tiling& tiling, const Problem& problem);

Plan choose_plan(const Problem& problem);

}  // namespace needlefish::cuda
