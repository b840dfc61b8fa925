// A call, as the chooser sees it, and one way to run it.
#pragma once

#include <cstdint>

#include "cuda/architecture.h"
#include "layout/kernel_config.h"
#include "layout/tile_grid.h"

namespace needlefish::cuda {

struct Problem {
  layout::RecordFormat format;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t strip_records = 0;
  int multiprocessors = 0;
  Architecture architecture;

  friend bool operator==(const Problem&, const Problem&) = default;
};

struct Plan {
  layout::Tiling tiling;
  layout::TileGrid grid{};
  std::int64_t blocks = 0;
};

}  // namespace needlefish::cuda
