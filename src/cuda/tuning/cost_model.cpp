#include "cuda/tuning/cost_model.h"

#include <algorithm>
#include <cmath>

#include "cuda/tuning/fitted_costs.h"
#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

using layout::Element;
using layout::MainLoop;
using layout::Scaling;
using layout::Tiling;

constexpr double kUsualInstructions = 100;  // To decode for 16-bit x.
// It moves times in steps, so a fit could not find it.
constexpr double kShareOfSmsInLargeClusters = 0.9;

double ceil_div(double value, double divisor) { return std::ceil(value / divisor); }

double chunks_of(const Tiling& tiling) { return ceil_div(tiling.tokens, layout::kChunkTokens); }

bool is_sparse(const Tiling& tiling, const layout::Operands& operands) {
  return operands.format.is_sparse || compresses_x(tiling, operands);
}

// Instructions that a warp runs for its slab of a record, whatever the count of tokens.
double decoding_instructions(const Tiling& tiling, const layout::Operands& operands,
                             const CostConstants& costs) {
  const bool in_weights = tiling.folds || scaling_of(tiling, operands) == Scaling::kInWeights;
  if (operands.format.order == layout::Order::kMarlin && in_weights) {
    return looks_up_groups(operands.format) ? costs.marlin_lookup_instructions
                                            : costs.marlin_instructions;
  }
  if (bytes_of(operands.x) == 2) return kUsualInstructions;
  if (is_tile(operands.format.code)) return costs.tile_instructions;
  if (operands.format.order == layout::Order::kRows) return costs.row_order_instructions;
  if (operands.x == Element::kInt8)
    return in_weights ? costs.folded_int8_instructions : costs.int8_instructions;
  return in_weights ? costs.folded_fp8_instructions : costs.fp8_instructions;
}

// And those that scale the sums of each chunk.
double scaling_instructions(const Tiling& tiling, const layout::Operands& operands,
                            const CostConstants& costs) {
  if (bytes_of(operands.x) == 2 || scaling_of(tiling, operands) != Scaling::kOnSums) return 0;
  // Loading a scale for each column takes shared memory from the tensor cores.
  if (operands.token_terms == layout::TokenTerms::kScaleForEachRecord && !tiling.swaps)
    return costs.column_scaling_instructions;
  if (is_sparse(tiling, operands) && operands.format.scale == Element::kNone)
    return costs.sparse_promoting_instructions;
  return (operands.x == Element::kInt8 ? costs.int8_scaling_instructions
                                       : costs.fp8_scaling_instructions) *
         operands.format.slots;
}

// What one record takes of a busy SM. Multiplying overlaps with the rest less than it adds to it.
double record_time(const Tiling& tiling, const layout::Operands& operands,
                   const CostConstants& costs) {
  const double chunks = chunks_of(tiling);
  // Sparse instructions are twice as quick, but shared memory cannot feed them at that rate.
  const double wide_chunks = chunks * bytes_of(operands.x) / 2 *
                             (is_sparse(tiling, operands) ? costs.sparse_chunk_share : 1);
  const double decoding = decoding_instructions(tiling, operands, costs) / kUsualInstructions *
                          (is_sparse(tiling, operands) ? costs.sparse_decoding_share : 1);
  const double scaling =
      costs.scaling_instruction_us * chunks * scaling_instructions(tiling, operands, costs);
  if (tiling.loop == MainLoop::kWgmma) {
    // A tile is written to shared memory, and then read from it with x.
    const double shared_bytes =
        is_tile(operands.format.code) && !tiling.swaps
            ? 2 * record_bytes(operands.format) + tiling.tokens * layout::kRecordInputs
            : 0;
    // With int4 to decode as well, no warpgroup has time to hide the scaling of another's FP8 sums.
    const bool is_exposed = operands.format.code == layout::Code::kInt4ToFp8 && scaling > 0;
    return std::max(
        {(is_exposed ? costs.wgmma_exposed_chunk_us : costs.wgmma_chunk_us) * wide_chunks,
         costs.wgmma_decoding_us * decoding + costs.wgmma_chunk_beside_decoding_us * wide_chunks +
             scaling,
         shared_bytes / costs.shared_bytes_per_us});
  }
  // The same warps copy x, which begins to show beyond two chunks.
  const double strips = most_bands(tiling) * band_slabs(tiling) / double{layout::kStripSlabs};
  const double copying = chunks > 2 ? costs.mma_copying_chunk_us * wide_chunks / strips : 0;
  // Hopper's mma.sync widens FP8 to 16 bits first.
  const double widening = operands.x == Element::kFloat8E4M3
                              ? costs.mma_widening_us + costs.mma_widening_chunk_us * chunks
                              : 0;
  return (costs.mma_decoding_us + costs.mma_decoding_per_warp_us * tiling.token_warps) * decoding +
         costs.mma_chunk_us * wide_chunks + scaling + copying + widening;
}

// What one stage takes a warpgroup, or a warp, that has the SM to itself.
double lone_stage_time(const Tiling& tiling, const layout::Operands& operands,
                       const CostConstants& costs) {
  const double record = record_time(tiling, operands, costs);
  if (tiling.loop != MainLoop::kWgmma) {
    return costs.mma_stage_us +
           costs.mma_stage_share * record * band_slabs(tiling) / tiling.token_warps;
  }
  if (bytes_of(operands.x) == 1) {
    const bool drains = scaling_of(tiling, operands) == Scaling::kOnSums;
    const double share =
        tiling.swaps ? tiling.width / static_cast<double>(math_warpgroups(tiling)) : 1;
    if (takes_stage_pairs(tiling, operands))
      return costs.paired_stage_us + costs.drained_stage_share * share * record;
    return drains ? costs.drained_stage_us + costs.drained_stage_share * share * record
                  : costs.byte_stage_us + costs.byte_stage_share * record;
  }
  if (operands.format.is_sparse)
    return costs.sparse_stage_us + costs.sparse_stage_share * record;  // Every record drains.
  const bool short_of_registers = math_warps(tiling) == 16 && tiling.tokens > 96;
  return short_of_registers ? costs.cramped_stage_us : costs.wide_stage_us;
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

const CostConstants& costs_of(const Architecture& architecture) {
  return architecture.is_hopper() ? kHopperCosts : kPortableCosts;
}

double expected_microseconds(const Plan& plan, const Problem& problem) {
  return expected_microseconds(plan, problem, costs_of(problem.architecture));
}

double expected_microseconds(const Plan& plan, const Problem& problem, const CostConstants& costs) {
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
      has_sparse_tiles(tiling, problem.operands) && tiling.loop == MainLoop::kWgmma
          ? costs.sparse_l2_bytes_per_us
          : costs.l2_bytes_per_us;
  const double lone = lone_stage_time(tiling, problem.operands, costs);
  const double stage_time = std::max(lone, (costs.memory_latency_us + lone) / tiling.stages);
  const bool slow_rows = tiling.loop == MainLoop::kWgmma && problem.rows_split_sectors;
  const double copying = slow_rows ? sm.tiles * sm.records * rows * costs.split_sector_row_us : 0;
  double time = soft_maximum(
      {copying, busy_experts(problem) * weight_bytes / costs.dram_bytes_per_us, l2_bytes / l2_rate,
       sm.strips * sm.records * record_time(tiling, problem.operands, costs),
       sm.rounds * ceil_div(sm.records, tiling.slices) * stage_time});

  // Room for strips that no tile has could have been more stages.
  const bool is_hungry = bytes_of(problem.operands.x) == 1 || problem.operands.format.is_sparse;
  if (is_hungry && is_persistent(tiling))
    time *= 1 + costs.unused_strip_share * (tiling.width - sm.widest_tile);

  // What the main loop does not hide: starting, filling the first stage, summing and storing.
  time += costs.launch_us + (cluster_blocks(tiling) > 1 ? costs.cluster_launch_us : 0);
  if (!is_persistent(tiling)) {
    const bool hidden = tiling.loop != MainLoop::kWgmma && tiling.blocks_per_sm > 1;
    time += (sm.rounds - 1) * (hidden ? costs.hidden_restart_us : costs.exposed_restart_us);
  }
  time += tiling.slices * (sm.widest_tile * record + x_record) / costs.first_stage_bytes_per_us;
  if (k_splits(tiling) > 1) {
    const double chunks = sm.strips * layout::kStripSlabs * chunks_of(tiling) * tiling.slices;
    time += chunks * layout::kChunkBytes /
            (tiling.cluster > 1 ? costs.cluster_sum_bytes_per_us : costs.block_sum_bytes_per_us);
  }
  if (plan.parts > 1)
    time += costs.second_kernel_us +
            static_cast<double>(plan.parts * part_bytes(problem.m, problem.n)) /
                costs.scratch_bytes_per_us;
  const double waited_for = tiling.staged_tokens > 0 ? sm.widest_tile : sm.strips / tiling.cluster;
  return time + waited_for * rows * layout::kStripChannels * 2 / costs.output_bytes_per_us;
}

}  // namespace needlefish::cuda
