// The constants are fitted to a sweep on an H100 SXM. Other GPUs are slower in roughly the same
// proportions, which is all that a ranking needs. Times are in microseconds, rates in bytes to one.
#include "cuda/cost_model.h"

#include <algorithm>
#include <cmath>

#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

using layout::Element;
using layout::MainLoop;
using layout::Scaling;
using layout::Tiling;

constexpr double kDramRate = 3.5e6;  // Above the real one, which the soft maximum makes up for.
constexpr double kL2Rate = 19e6;
constexpr double kSparseL2Rate = 11e6;     // Nearer the real one, since little else hides it.
constexpr double kFirstStageRate = 270e3;  // Into one SM, as are the next four.
constexpr double kSharedRate = 190e3;
constexpr double kOutputRate = 61e3;
constexpr double kBlockSumRate = 110e3;
constexpr double kClusterSumRate = 29e3;
constexpr double kScratchRate = 2.5e6;  // Parts are written, and then read.

constexpr double kLaunch = 2.5;
constexpr double kClusterLaunch = 0.29;
constexpr double kSecondKernel = 1.5;
constexpr double kMemoryLatency = 0.5;
constexpr double kExposedRestart = 1.4;  // Of each round of blocks after the first.
constexpr double kHiddenRestart = 0.38;
constexpr double kSplitSectorRow = 0.0046;  // For the copy engine to fetch a record of such a row.
constexpr double kShareOfSmsInLargeClusters = 0.9;

double ceil_div(double value, double divisor) { return std::ceil(value / divisor); }

double chunks_of(const Tiling& tiling) { return ceil_div(tiling.tokens, layout::kChunkTokens); }

bool is_sparse(const Tiling& tiling, const layout::Operands& operands) {
  return operands.format.is_sparse || compresses_x(tiling, operands);
}

// Instructions that a warp runs for its slab of a record, whatever the count of tokens.
double decoding_instructions(const Tiling& tiling, const layout::Operands& operands) {
  const bool in_weights = scaling_of(tiling, operands) == Scaling::kInWeights;
  if (operands.format.order == layout::Order::kMarlin && in_weights) {
    return looks_up_groups(operands.format) ? 400 : 135;
  }
  if (bytes_of(operands.x) == 2) return 100;
  if (is_tile(operands.format.code)) return 40;
  if (operands.format.order == layout::Order::kRows) return 90;
  if (operands.x == Element::kInt8) return in_weights ? 125 : 50;
  return in_weights ? 190 : 150;
}

// And those that scale the sums of each chunk.
double scaling_instructions(const Tiling& tiling, const layout::Operands& operands) {
  if (bytes_of(operands.x) == 2 || scaling_of(tiling, operands) != Scaling::kOnSums) return 0;
  // Loading a scale for each column takes shared memory from the tensor cores.
  if (operands.token_terms == layout::TokenTerms::kScaleForEachRecord && !tiling.swaps) return 14;
  if (is_sparse(tiling, operands) && operands.format.scale == Element::kNone) return 2;
  return (operands.x == Element::kInt8 ? 8 : 4) * operands.format.slots;
}

// What one record takes of a busy SM. Multiplying overlaps with the rest less than it adds to it.
double record_time(const Tiling& tiling, const layout::Operands& operands) {
  const double chunks = chunks_of(tiling);
  // Sparse instructions are twice as quick, but shared memory cannot feed them at that rate.
  const double wide_chunks =
      chunks * bytes_of(operands.x) / 2 * (is_sparse(tiling, operands) ? 0.75 : 1);
  const double decoding =
      decoding_instructions(tiling, operands) / 100 * (is_sparse(tiling, operands) ? 0.6 : 1);
  const double scaling = 0.0006 * chunks * scaling_instructions(tiling, operands);
  if (tiling.loop == MainLoop::kWgmma) {
    // A tile is written to shared memory, and then read from it with x.
    const double shared_bytes =
        is_tile(operands.format.code) && !tiling.swaps
            ? 2 * record_bytes(operands.format) + tiling.tokens * layout::kRecordInputs
            : 0;
    // With int4 to decode as well, no warpgroup has time to hide the scaling of another's FP8 sums.
    const bool is_exposed = operands.format.code == layout::Code::kInt4ToFp8 && scaling > 0;
    return std::max({(is_exposed ? 0.03 : 0.018) * wide_chunks,
                     0.083 * decoding + 0.0128 * wide_chunks + scaling,
                     shared_bytes / kSharedRate});
  }
  // The same warps copy x, which begins to show beyond two chunks.
  const double strips = most_bands(tiling) * band_slabs(tiling) / double{layout::kStripSlabs};
  const double copying = chunks > 2 ? 0.01 * wide_chunks / strips : 0;
  // Hopper's mma.sync widens FP8 to 16 bits first.
  const double widening = operands.x == Element::kFloat8E4M3 ? 0.04 + 0.03 * chunks : 0;
  return (0.033 + 0.025 * tiling.token_warps) * decoding + 0.03 * wide_chunks + scaling + copying +
         widening;
}

// What one stage takes a warpgroup, or a warp, that has the SM to itself.
double lone_stage_time(const Tiling& tiling, const layout::Operands& operands) {
  const double record = record_time(tiling, operands);
  if (tiling.loop != MainLoop::kWgmma) {
    return 0.028 + 0.93 * record * band_slabs(tiling) / tiling.token_warps;
  }
  if (bytes_of(operands.x) == 1) {
    const bool drains = scaling_of(tiling, operands) == Scaling::kOnSums;
    const double share =
        tiling.swaps ? tiling.width / static_cast<double>(math_warpgroups(tiling)) : 1;
    if (takes_stage_pairs(tiling, operands)) return 0.1 + 0.8 * share * record;
    return drains ? 0.18 + 0.8 * share * record : 0.15 + 0.6 * record;
  }
  if (operands.format.is_sparse) return 0.14 + 0.7 * record;  // Every record drains.
  const bool short_of_registers = math_warps(tiling) == 16 && tiling.tokens > 96;
  return short_of_registers ? 0.3 : 0.21;  // It then decodes only one step ahead.
}

// The work of the SM that ends last.
struct BusiestSm {
  BusiestSm(const Plan& plan, const Problem& problem) {
    const Tiling& tiling = plan.tiling;
    const layout::TileGrid& grid = plan.grid;
    const int k_parts = tiling.cluster * plan.parts;
    const double tiles_at_once =
        problem.multiprocessors *
        (tiling.cluster > kLargestEvenCluster ? kShareOfSmsInLargeClusters : 1) /
        (k_parts * tiling.sharers);
    const double band_strips = band_slabs(tiling) / double{layout::kStripSlabs};
    tiles = ceil_div(grid.tiles, tiles_at_once);
    // In the mma loop a narrow tile leaves schedulers idle, and is no quicker. Persistent blocks
    // that share an SM may all have wide ones.
    const int together = is_persistent(tiling) ? tiling.blocks_per_sm : 1;
    const double wide =
        std::min(tiles, ceil_div(grid.wide_tiles, tiles_at_once * together) * together);
    const double bands =
        tiling.loop == MainLoop::kMma ? tiles * tiling.width : tiles * grid.narrow_width + wide;
    // A swapped tile multiplies all but one of its strips, whether or not it has them.
    strips = std::max(bands * band_strips, tiling.swaps ? tiles * (tiling.width - 1) : 0);
    widest_tile = tile_at(grid, 0).width * band_strips;
    rounds = ceil_div(tiles, tiling.blocks_per_sm);
    records = ceil_div(static_cast<double>(problem.strip_records), k_parts);
  }

  double tiles;
  double strips;       // Over all its tiles.
  double widest_tile;  // In strips.
  double rounds;       // Of resident blocks.
  double records;      // In each strip.
};

// Where two limits are close, both show.
double soft_maximum(std::initializer_list<double> times) {
  double cubes = 0;
  for (const double time : times) cubes += time * time * time;
  return std::cbrt(cubes);
}

// Those that are likely to have a row, and so to be read.
double busy_experts(const Problem& problem) {
  if (!problem.operands.is_grouped) return 1;
  const double idle = std::pow(1 - 1.0 / problem.experts, static_cast<double>(problem.m));
  return problem.experts * (1 - idle);
}

}  // namespace

std::int64_t likely_runs(const Problem& problem, int tokens) {
  // An expert's count of rows is about normal. Far below the mean, every run exists.
  const double mean = static_cast<double>(problem.m) / problem.experts;
  const double spread = std::sqrt(2 * mean);
  const double certain = std::floor(std::max(mean - 3 * spread, 0.0) / tokens);
  double further = certain;
  const auto possible = static_cast<std::int64_t>(std::ceil((mean + 3 * spread) / tokens));
  for (auto run = static_cast<std::int64_t>(certain) + 1; run < possible; ++run) {
    further += std::erfc((static_cast<double>(run * tokens) + 0.5 - mean) / spread) / 2;
  }
  return static_cast<std::int64_t>(std::ceil(busy_experts(problem) + problem.experts * further));
}

double expected_microseconds(const Plan& plan, const Problem& problem) {
  const Tiling& tiling = plan.tiling;
  const BusiestSm sm(plan, problem);
  const auto n = static_cast<double>(problem.n);
  const auto strip_records = static_cast<double>(problem.strip_records);
  const double record = record_bytes(problem.operands.format);
  const double rows = std::min<double>(tiling.tokens, static_cast<double>(problem.m));
  const double x_record = rows * x_row_bytes(tiling, problem.operands);
  const double weight_bytes = ceil_div(n, layout::kStripChannels) * strip_records * record;

  const double l2_bytes = plan.grid.token_tiles * weight_bytes +
                          plan.grid.tiles * tiling.sharers * strip_records * x_record;
  const double l2_rate =
      has_sparse_tiles(tiling, problem.operands) && tiling.loop == MainLoop::kWgmma ? kSparseL2Rate
                                                                                    : kL2Rate;
  const double lone = lone_stage_time(tiling, problem.operands);
  const double stage_time = std::max(lone, (kMemoryLatency + lone) / tiling.stages);
  const bool slow_rows = tiling.loop == MainLoop::kWgmma && problem.rows_split_sectors;
  const double copying = slow_rows ? sm.tiles * sm.records * rows * kSplitSectorRow : 0;
  double time =
      soft_maximum({copying, busy_experts(problem) * weight_bytes / kDramRate, l2_bytes / l2_rate,
                    sm.strips * sm.records * record_time(tiling, problem.operands),
                    sm.rounds * ceil_div(sm.records, tiling.slices) * stage_time});

  // Room for strips that no tile has could have been more stages.
  const bool is_hungry = bytes_of(problem.operands.x) == 1 || problem.operands.format.is_sparse;
  if (is_hungry && is_persistent(tiling)) time *= 1 + 0.005 * (tiling.width - sm.widest_tile);

  // What the main loop does not hide: starting, filling the first stage, summing and storing.
  time += kLaunch + (cluster_blocks(tiling) > 1 ? kClusterLaunch : 0);
  if (!is_persistent(tiling)) {
    const bool hidden = tiling.loop != MainLoop::kWgmma && tiling.blocks_per_sm > 1;
    time += (sm.rounds - 1) * (hidden ? kHiddenRestart : kExposedRestart);
  }
  time += tiling.slices * (sm.widest_tile * record + x_record) / kFirstStageRate;
  if (k_splits(tiling) > 1) {
    const double chunks = sm.strips * layout::kStripSlabs * chunks_of(tiling) * tiling.slices;
    time += chunks * layout::kChunkBytes / (tiling.cluster > 1 ? kClusterSumRate : kBlockSumRate);
  }
  if (plan.parts > 1)
    time += kSecondKernel +
            static_cast<double>(plan.parts * part_bytes(problem.m, problem.n)) / kScratchRate;
  const double waited_for = tiling.staged_tokens > 0 ? sm.widest_tile : sm.strips / tiling.cluster;
  return time + waited_for * rows * layout::kStripChannels * 2 / kOutputRate;
}

}  // namespace needlefish::cuda
