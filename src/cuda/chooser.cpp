#include "cuda/chooser.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/errors.h"
#include "cuda/cost_model.h"
#include "cuda/sections.h"
#include "cuda/tilings.h"
#include "layout/arguments.h"

namespace needlefish::cuda {
namespace {

using layout::ceil_div;

// Kernels count tiles in 32 bits, and step past the last.
constexpr std::int64_t kMostBlocks = std::int64_t{1} << 30;

constexpr std::int64_t kMostScratchBytes = 16 << 20;

std::int64_t bands_of(const layout::Tiling& tiling, const Problem& problem) {
  const int band_channels = band_slabs(tiling) * layout::kSlabChannels;
  return ceil_div<std::int64_t>(problem.n, band_channels);
}

bool can_count(const layout::Tiling& tiling, const Problem& problem) {
  return bands_of(tiling, problem) * ceil_div<std::int64_t>(problem.m, tiling.tokens) <=
         kMostBlocks / tiling.cluster;
}

Plan with_quickest_parts(Plan plan, const Problem& problem) {
  const auto most_parts = std::min<std::int64_t>(
      layout::kMostParts, kMostScratchBytes / part_bytes(problem.m, problem.n));
  Plan best = plan;
  for (plan.parts = 2; plan.parts <= most_parts; ++plan.parts) {
    if (expected_microseconds(plan, problem) < expected_microseconds(best, problem)) best = plan;
  }
  return best;
}

Plan quickest_plan(const Problem& problem) {
  Plan best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto tilings = tilings_for(problem.operands, problem.architecture);
  // Past the first count of tokens that holds M, a tile only gets emptier. But Hopper has FP8 in
  // wgmma alone, so its mma.sync would widen what the decoder has just narrowed.
  const bool widens =
      problem.architecture.is_hopper() && problem.operands.format.code == layout::Code::kInt4ToFp8;
  const std::int64_t m = widens ? std::max<std::int64_t>(problem.m, 16) : problem.m;
  const auto holding = std::ranges::lower_bound(tilings, m, {}, &layout::Tiling::tokens);
  const int most_tokens = (holding != tilings.end() ? *holding : tilings.back()).tokens;
  for (const layout::Tiling& tiling : tilings) {
    if (tiling.tokens > most_tokens || !can_count(tiling, problem)) continue;
    const Plan plan = plan_with(tiling, problem);
    if (const double time = expected_microseconds(plan, problem); time < best_time) {
      best = plan;
      best_time = time;
    }
  }
  require(best.blocks > 0, "linear: the output is too large for one call on a GPU, got ", problem.m,
          " x ", problem.n);
  return best;
}

}  // namespace

Problem problem_of(const PackedLayout& layout, std::int64_t m, bool fast_accum, int multiprocessors,
                   const Architecture& architecture) {
  const Sections sections(layout);
  // Any other x is copied, to aligned rows.
  const bool rows_split_sectors = sections.token_terms == layout::TokenTerms::kNone &&
                                  !layout.gathers && layout.info.k % 16 == 8;
  return {sections.operands(FloatType::kBFloat16, fast_accum),
          m,
          layout.info.n,
          sections.strip_records,
          multiprocessors,
          architecture,
          rows_split_sectors};
}

Plan plan_with(const layout::Tiling& tiling, const Problem& problem) {
  require(can_count(tiling, problem), "linear: the output is too large for ", name_of(tiling),
          ", got ", problem.m, " x ", problem.n);
  const std::int64_t bands = bands_of(tiling, problem);
  const auto token_tiles = ceil_div(problem.m, std::int64_t{tiling.tokens} * tiling.sharers);
  auto columns = ceil_div<std::int64_t>(bands, most_bands(tiling));
  if (tiling.loop == layout::MainLoop::kWgmma && tiling.cluster <= kLargestEvenCluster) {
    // Rather than leave SMs idle in the last wave, make more and narrower columns.
    const std::int64_t wave = ceil_div(problem.multiprocessors, cluster_blocks(tiling));
    columns = std::min(bands, layout::round_up(columns * token_tiles, wave) / token_tiles);
  }
  const layout::TileGrid grid = layout::make_tile_grid(
      static_cast<int>(token_tiles), static_cast<int>(bands), static_cast<int>(columns));
  const int resident = ceil_div(problem.multiprocessors * tiling.blocks_per_sm, tiling.sharers);
  const std::int64_t clusters = is_persistent(tiling) ? std::min(grid.tiles, resident) : grid.tiles;
  const Plan whole{tiling, grid, clusters * cluster_blocks(tiling)};
  return can_have_parts(tiling) ? with_quickest_parts(whole, problem) : whole;
}

Plan choose_plan(const Problem& problem) {
  // Ranking every tiling costs more than a launch, and a model repeats a few shapes.
  struct Answer {
    Problem problem;
    Plan plan;
  };
  thread_local std::array<Answer, 32> recent;
  thread_local std::size_t oldest = 0;
  const auto found = std::ranges::find(recent, problem, &Answer::problem);
  if (found != recent.end()) return found->plan;
  const Plan plan = quickest_plan(problem);
  recent[oldest++ % recent.size()] = {problem, plan};
  return plan;
}

}  // namespace needlefish::cuda
