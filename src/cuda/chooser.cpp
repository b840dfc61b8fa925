#include "cuda/chooser.h"

#include <algorithm>

#include "cuda/tilings.h"

namespace needlefish::cuda {

using layout::ceil_div;

Plan plan_with(const layout::Tiling& tiling, const Problem& problem) {
  const auto bands = ceil_div<std::int64_t>(problem.n, band_slabs(tiling) * layout::kSlabChannels);
  const auto token_tiles = ceil_div<std::int64_t>(problem.m, tiling.tokens);
  const auto fewest_columns = ceil_div<std::int64_t>(bands, most_bands(tiling));
  std::int64_t columns = fewest_columns;
  const std::int64_t resident = problem.multiprocessors * tiling.blocks_per_sm;
  if (tiling.cluster <= 2 && !(tiling.variant & 512)) {
    const std::int64_t wave = problem.multiprocessors / tiling.cluster;
    columns = std::min(bands, layout::round_up(fewest_columns * token_tiles, wave) / token_tiles);
  }
  const std::int64_t tiles = columns * token_tiles;
  const bool persistent = tiling.loop == layout::MainLoop::kWgmma && k_splits(tiling) == 1;
  return {tiling,
          layout::make_tile_grid(static_cast<int>(token_tiles), static_cast<int>(bands),
                                 static_cast<int>(columns)),
          persistent ? std::min(tiles, resident) : tiles * tiling.cluster};
}

Plan choose_plan(const Problem& problem) {
  const auto tilings = tilings_for(problem.format);
  if (problem.m <= 2) return plan_with(tilings.front(), problem);
  return plan_with(problem.m <= 32 ? tilings[1] : tilings.back(), problem);
}

}  // namespace needlefish::cuda
