#include "cuda/tuning/chooser.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <tuple>

#include "core/errors.h"
#include "cuda/tuning/cost_model.h"
#include "cuda/tuning/tilings.h"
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

// Whatever their offsets, experts cannot have more. Each may start a run up to 3 rows early.
std::int64_t most_token_tiles(const layout::Tiling& tiling, const Problem& problem) {
  const auto busy_experts = std::min<std::int64_t>(problem.experts, problem.m);
  return busy_experts +
         ceil_div(problem.m + 3 * busy_experts, std::int64_t{tiling.tokens} * tiling.multicast);
}

bool can_count(const layout::Tiling& tiling, const Problem& problem) {
  return bands_of(tiling, problem) * most_token_tiles(tiling, problem) <=
         kMostBlocks / cluster_blocks(tiling);
}

// Whether persistent blocks take several waves of tiles, from several runs of tokens. The tensor
// cores limit such a call, and run faster if less power goes to moving data.
bool has_waves_of_prefill(const layout::Tiling& tiling, const Problem& problem,
                          std::int64_t token_tiles, std::int64_t columns) {
  return is_persistent(tiling) && tiling.blocks_per_sm == 1 && !problem.operands.is_grouped &&
         token_tiles > 1 && token_tiles * columns * tiling.multicast > problem.multiprocessors;
}

// Rather than leave SMs idle in the last wave, a grid has more and narrower columns.
std::int64_t columns_of(const layout::Tiling& tiling, const Problem& problem,
                        std::int64_t token_tiles, int parts) {
  const std::int64_t bands = bands_of(tiling, problem);
  const auto fewest = ceil_div<std::int64_t>(bands, most_bands(tiling));
  const auto filling = [&](std::int64_t wave) {
    return layout::round_up(fewest * token_tiles, wave) / token_tiles;
  };
  if (spreads_narrow_tiles(tiling, problem.operands)) {
    return std::min(ceil_div<std::int64_t>(bands, tiling.width - 1),
                    filling(std::max(problem.multiprocessors / parts, 1)));
  }
  if (tiling.loop != layout::MainLoop::kWgmma || tiling.cluster > kLargestEvenCluster ||
      problem.operands.quantizes_y) {
    return fewest;
  }
  const std::int64_t wave = ceil_div(problem.multiprocessors, cluster_blocks(tiling));
  const std::int64_t filled = std::min(bands, filling(wave));
  if (!has_waves_of_prefill(tiling, problem, token_tiles, fewest)) return filled;
  // Each further column reads x again, which is wasted unless the busiest block gets fewer bands.
  const auto busiest = [&](std::int64_t columns) {
    return ceil_div(columns * token_tiles, wave) * (bands / columns) +
           ceil_div(bands % columns * token_tiles, wave);
  };
  return busiest(filled) < busiest(fewest) ? filled : fewest;
}

Plan quickest_plan(const std::vector<layout::Tiling>& tilings, const Problem& problem) {
  Plan best;
  double best_time = std::numeric_limits<double>::infinity();
  const int most_tokens = most_useful_tokens(tilings, problem);
  for (const layout::Tiling& tiling : tilings) {
    if (!is_useful(tiling, most_tokens) || !can_count(tiling, problem)) continue;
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

// Tilings that agree on this add the same numbers in the same order.
auto order_of_sums(const layout::Tiling& tiling, const layout::Operands& operands) {
  const layout::Scaling scaling = scaling_of(tiling, operands);
  if (operands.x == layout::Element::kInt8 && !may_scale_accumulators(scaling)) {
    return std::tuple(scaling, 0, 0, false, false, false);  // Integers have no order.
  }
  const bool promotes_pairs =
      scaling == layout::Scaling::kOnAccumulators && takes_stage_pairs(tiling, operands);
  return std::tuple(scaling, tiling.slices, tiling.cluster, tiling.loop == layout::MainLoop::kWgmma,
                    tiling.swaps, promotes_pairs);
}

// Those of the one order that loses least at its worst M. The problem's own M plays no part.
std::vector<layout::Tiling> invariant_tilings(const std::vector<layout::Tiling>& all,
                                              Problem problem) {
  std::map<decltype(order_of_sums(all[0], problem.operands)), std::vector<layout::Tiling>> orders;
  for (const layout::Tiling& tiling : all) {
    if (tiling.shares_strip) continue;  // Which strips are shared depends on M.
    orders[order_of_sums(tiling, problem.operands)].push_back(tiling);
  }
  problem.rows_split_sectors = false;  // It depends on the strides of x, and so on M too.
  std::vector<double> losses(orders.size());
  for (const int m : {1, 16, 64, 256, 1024, 4096}) {
    problem.m = std::int64_t{m} * std::max(problem.experts / 8, 1);
    const auto time = [&](const std::vector<layout::Tiling>& tilings) {
      return expected_microseconds(quickest_plan(tilings, problem), problem);
    };
    const double least = time(all);
    for (auto loss = losses.begin(); const auto& [order, tilings] : orders) {
      *loss = std::max(*loss, time(tilings) / least);
      ++loss;
    }
  }
  return std::next(orders.begin(), std::ranges::min_element(losses) - losses.begin())->second;
}

}  // namespace

int most_useful_tokens(const std::vector<layout::Tiling>& tilings, const Problem& problem) {
  // Some codes are quicker in the wgmma loop at any M. Hopper has FP8 in wgmma alone, so its
  // mma.sync would widen what the decoder has just narrowed. And only that loop has a pair table.
  const layout::Code code = problem.operands.format.code;
  const bool suits_wgmma = problem.architecture.is_hopper() &&
                           (code == layout::Code::kInt4ToFp8 || code == layout::Code::kTable);
  const std::int64_t m = suits_wgmma ? std::max<std::int64_t>(problem.m, 16) : problem.m;
  const auto holding = std::ranges::lower_bound(tilings, m, {}, &layout::Tiling::tokens);
  return (holding != tilings.end() ? *holding : tilings.back()).tokens;
}

int most_parts(const layout::Tiling& tiling, const Problem& problem) {
  if (!can_have_parts(tiling, problem.operands) || problem.is_invariant) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(
      kMostScratchBytes / part_bytes(problem.m, problem.n), 1, layout::kMostParts));
}

Plan plan_with(const layout::Tiling& tiling, const Problem& problem, int parts) {
  require(can_count(tiling, problem), "linear: the output is too large for ", name_of(tiling),
          ", got ", problem.m, " x ", problem.n);
  const std::int64_t bands = bands_of(tiling, problem);
  const bool is_grouped = problem.operands.is_grouped;
  const auto token_tiles =
      is_grouped ? likely_runs(problem, tiling.tokens)
                 : ceil_div(problem.m, std::int64_t{tiling.tokens} * tiling.multicast);
  const std::int64_t columns = columns_of(tiling, problem, token_tiles, parts);
  const layout::TileGrid grid = layout::make_tile_grid(
      static_cast<int>(token_tiles), static_cast<int>(bands), static_cast<int>(columns));
  int resident = ceil_div(problem.multiprocessors * tiling.blocks_per_sm, tiling.multicast);
  // Equal tiles need only the blocks that keep the count of waves. Those share more of L2.
  if (grid.wide_tiles == 0 && has_waves_of_prefill(tiling, problem, token_tiles, columns)) {
    resident = ceil_div(grid.tiles, ceil_div(grid.tiles, resident));
  }
  // With experts, a block beyond the last tile clears the rows that none of them takes.
  const std::int64_t tiles =
      is_grouped ? most_token_tiles(tiling, problem) * columns + 1 : grid.tiles;
  const auto clusters = is_persistent(tiling) ? std::min<std::int64_t>(tiles, resident) : tiles;
  return {tiling, grid, clusters * cluster_blocks(tiling), parts};
}

Plan plan_with(const layout::Tiling& tiling, const Problem& problem) {
  Plan best = plan_with(tiling, problem, 1);
  for (int parts = 2; parts <= most_parts(tiling, problem); ++parts) {
    const Plan plan = plan_with(tiling, problem, parts);
    if (expected_microseconds(plan, problem) < expected_microseconds(best, problem)) best = plan;
  }
  return best;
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
  const auto all = tilings_for(problem.operands, problem.architecture);
  require(!all.empty(), "linear: no kernel for this scheme fits the GPU's ",
          problem.architecture.shared_bytes_per_sm, " bytes of shared memory");
  const Plan plan =
      quickest_plan(problem.is_invariant ? invariant_tilings(all, problem) : all, problem);
  recent[oldest++ % recent.size()] = {problem, plan};
  return plan;
}

std::vector<std::string> configurations(const Problem& problem) {
  std::vector<std::string> names;
  for (const layout::Tiling& tiling : tilings_for(problem.operands, problem.architecture)) {
    names.push_back(name_of(tiling));
  }
  return names;
}

Plan plan_named(std::string_view configuration, const Problem& problem) {
  if (configuration.empty()) return choose_plan(problem);
  for (const layout::Tiling& tiling : tilings_for(problem.operands, problem.architecture)) {
    if (name_of(tiling) == configuration) return plan_with(tiling, problem);
  }
  refuse("linear: the configuration must be one of this weight's, got ", Quoted{configuration});
}

}  // namespace needlefish::cuda
