// A call takes the time to start its blocks, to run their main loops, and to end them. A loop is
// limited by fetching and by computing, each of which has several limits of its own.
#include "cuda/tuning/cost_model.h"

#include <algorithm>
#include <cmath>

#include "cuda/tuning/fitted_costs.h"
#include "cuda/tuning/record_cost.h"
#include "cuda/tuning/tilings.h"
#include "layout/arguments.h"
#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

using layout::MainLoop;
using layout::Tiling;

// It moves times in steps, so a fit could not find it.
constexpr double kShareOfSmsInLargeClusters = 0.9;
constexpr double kMegabyte = 1e6;
constexpr double kGigabyte = 1e9;

double ceil_div(double value, double divisor) { return std::ceil(value / divisor); }

double fourth_power(double value) { return value * value * value * value; }

// Where two limits are close, both show.
template <class... Times>
double soft_maximum(Times... times) {
  return std::sqrt(std::sqrt((fourth_power(times) + ...)));
}

// The limits within an SM overlap better.
template <class... Times>
double firm_maximum(Times... times) {
  return std::sqrt(soft_maximum(times * times...));
}

// Those that are likely to have a row, and so to be read.
double busy_experts(const Problem& problem) {
  if (!problem.operands.is_grouped) return 1;
  const double idle = std::pow(1 - 1.0 / problem.experts, static_cast<double>(problem.m));
  return problem.experts * (1 - idle);
}

// The SM that ends last has this much to do, in some rounds of resident blocks.
struct Load {
  double rounds;
  double tiles;
  double strips;             // In all those tiles.
  double multiplied_strips;  // These may be more than it fetches, or fewer.
  double share;              // Of the whole call, that all the SMs do meanwhile.

  Load operator-(const Load& other) const {
    return {rounds - other.rounds, tiles - other.tiles, strips - other.strips,
            multiplied_strips - other.multiplied_strips, share - other.share};
  }
};

class Estimate {
 public:
  Estimate(const Plan& plan, const Problem& problem, const CostConstants& costs)
      : plan_(plan),
        tiling_(plan.tiling),
        grid_(plan.grid),
        problem_(problem),
        costs_(costs),
        record_(plan.tiling, problem.operands, costs),
        k_parts_(tiling_.cluster * plan.parts),
        records_(ceil_div(static_cast<double>(problem.strip_records), k_parts_)),
        rows_(std::min<double>(tiling_.tokens, static_cast<double>(problem.m))),
        whole_(whole_load()) {}

  [[nodiscard]] double starting() const {
    double time = costs_.wgmma_launch_us;
    if (tiling_.loop == MainLoop::kSmallM) time = costs_.small_launch_us;
    if (tiling_.loop == MainLoop::kMma) time = costs_.mma_launch_us;
    time += costs_.warp_launch_us * math_warps(tiling_) * whole_.tiles / whole_.rounds;
    if (cluster_blocks(tiling_) > 1) {
      time += costs_.cluster_launch_us + costs_.cluster_block_us * cluster_blocks(tiling_);
    }
    if (quantizes_x()) time += quantizing(problem_.strip_records * layout::kRecordInputs);
    return time + (whole_.rounds - 1) * restarting();
  }

  // The last round may have so few blocks that its limit is not the others'. Large clusters start
  // whenever there is room, and keep to no rounds.
  [[nodiscard]] double looping() const {
    const double together = looping(whole_);
    if (whole_.rounds == 1 || has_large_clusters()) return together;
    const Load first = load_of((whole_.rounds - 1) * tiling_.blocks_per_sm);
    return std::lerp(together, looping(first) + looping(whole_ - first), costs_.last_round_share);
  }

  [[nodiscard]] double ending() const {
    const double bytes =
        whole_.strips * rows_ * layout::kStripChannels * bytes_of(problem_.operands.y);
    double time = tiling_.staged_tokens > 0 ? costs_.staging_us + bytes / costs_.staged_bytes_per_us
                                            : bytes / tiling_.cluster / costs_.output_bytes_per_us;
    if (k_splits(tiling_) > 1) time += summing();
    if (tiling_.shares_strip) time += costs_.shared_sum_us;
    if (tiling_.blocks_per_sm > 1) {
      time *= (1 + costs_.exposed_ending_share * (whole_.rounds - 1)) / whole_.rounds;
    }
    time += quantizing_y();
    if (plan_.parts == 1) return time;
    const auto sums = static_cast<double>(plan_.parts * part_bytes(problem_.m, problem_.n));
    return time + costs_.second_kernel_us + sums / costs_.scratch_bytes_per_us;
  }

 private:
  [[nodiscard]] bool quantizes_x() const {
    return problem_.operands.token_parameters != layout::TokenParameters::kNone;
  }

  [[nodiscard]] bool has_large_clusters() const { return tiling_.cluster > kLargestEvenCluster; }

  [[nodiscard]] double sms() const {
    return problem_.multiprocessors * (has_large_clusters() ? kShareOfSmsInLargeClusters : 1);
  }

  // This many tiles give each SM one block.
  [[nodiscard]] double tiles_at_once() const {
    return sms() / (plan_.parts * cluster_blocks(tiling_));
  }

  // This many blocks divide a tile's strips.
  [[nodiscard]] int blocks_side_by_side() const { return tiling_.shares_strip ? 2 : 1; }

  [[nodiscard]] double strips_in(double bands) const {
    return bands * band_slabs(tiling_) / layout::kStripSlabs;
  }

  // Wide tiles come first.
  [[nodiscard]] double bands_in_first(double tiles) const {
    return tiles * grid_.narrow_width + std::min<double>(tiles, grid_.wide_tiles);
  }

  // In the mma loop, a narrow tile takes longer than its share.
  [[nodiscard]] double bands_as_timed(int width) const {
    if (tiling_.loop != MainLoop::kMma) return width;
    const bool is_spread =
        width < tiling_.width && spreads_narrow_tiles(tiling_, problem_.operands);
    return tiling_.width - (is_spread ? std::min(costs_.spread_strip_share, 1.0) : 0);
  }

  // Of the SM's first tiles.
  [[nodiscard]] Load load_of(double tiles) const {
    // Persistent blocks that share an SM may all have wide tiles.
    const int together = is_persistent(tiling_) ? tiling_.blocks_per_sm : 1;
    const double wide =
        std::min(tiles, ceil_div(grid_.wide_tiles, tiles_at_once() * together) * together);
    const double bands = (tiles - wide) * bands_as_timed(grid_.narrow_width) +
                         wide * bands_as_timed(grid_.narrow_width + 1);
    const double strips = strips_in(bands) / blocks_side_by_side();
    const double all_tiles = std::min<double>(tiles * tiles_at_once(), grid_.tiles);
    // A swapped tile multiplies all but one of its strips, whether or not it has them.
    return {.rounds = ceil_div(tiles, tiling_.blocks_per_sm),
            .tiles = tiles,
            .strips = strips,
            .multiplied_strips = std::max(strips, tiling_.swaps ? tiles * (tiling_.width - 1) : 0),
            .share = bands_in_first(all_tiles) / bands_in_first(grid_.tiles)};
  }

  [[nodiscard]] Load whole_load() const {
    const double mean = grid_.tiles / tiles_at_once();
    double tiles = std::ceil(mean);
    // If experts may have several runs, the number of tiles is a guess. A round may then overflow.
    if (problem_.operands.is_grouped && grid_.token_tiles > problem_.experts) {
      tiles = std::max(tiles, mean + 0.5);
    }
    // Blocks that start while the quantiser runs avoid its SMs, if others have room for them.
    // A cluster needs both SMs of a pair.
    const double taken =
        std::min(static_cast<double>(problem_.m) *
                     std::min(cluster_blocks(tiling_), kLargestEvenCluster) / sms(),
                 1.0);
    if (quantizes_x() && tiles < tiling_.blocks_per_sm && mean + taken > tiles) {
      tiles += std::min(costs_.crowding_share, 1.0);
    }
    Load load = load_of(tiles);
    if (tiling_.shares_strip && tile_at(grid_, 0).width % 2 == 1) {
      load.multiplied_strips += costs_.shared_strip_share * tiles;
    }
    return load;
  }

  [[nodiscard]] double quantizing(std::int64_t columns) const {
    const double values = static_cast<double>(problem_.m) * static_cast<double>(columns);
    return costs_.quantizer_us + values / costs_.quantizer_values_per_us;
  }

  // The gated product of experts goes to a layer of the same scheme. Some epilogues spare that
  // layer its quantiser.
  [[nodiscard]] double quantizing_y() const {
    const layout::Operands& operands = problem_.operands;
    const bool feeds_groups =
        operands.is_grouped && is_gated(operands) &&
        operands.token_parameters == layout::TokenParameters::kScaleForEachRecord;
    return feeds_groups && !can_quantize_y(tiling_, operands) ? quantizing(problem_.n / 2) : 0;
  }

  [[nodiscard]] double restarting() const {
    if (is_persistent(tiling_)) return costs_.next_tile_us;
    // A large cluster waits for room on all its SMs, and only many neighbours hide that.
    if (has_large_clusters() && tiling_.blocks_per_sm <= 2) return costs_.cluster_restart_us;
    return tiling_.blocks_per_sm > 1 ? costs_.hidden_restart_us : costs_.exposed_restart_us;
  }

  [[nodiscard]] double summing() const {
    const double chunks = whole_.strips * layout::kStripSlabs * tiling_.slices *
                          ceil_div(tiling_.tokens, layout::kChunkTokens);
    double rate = costs_.block_sum_bytes_per_us;
    if (tiling_.cluster > 1) rate = costs_.pair_sum_bytes_per_us;
    if (has_large_clusters()) rate = costs_.cluster_sum_bytes_per_us;
    const bool is_late = plan_shared(tiling_, problem_.operands).reduction_reuses_stages;
    return whole_.rounds * (is_late ? costs_.late_sum_us : costs_.sum_us) +
           chunks * layout::kChunkBytes / rate;
  }

  [[nodiscard]] double stages_in(const Load& load) const {
    return load.rounds * ceil_div(records_, tiling_.slices);
  }

  [[nodiscard]] double looping(const Load& load) const {
    const double width = load.multiplied_strips / load.tiles;
    const double lone_stage = record_.of_lone_stage(width);
    const double records = load.multiplied_strips * records_;
    const double computing =
        firm_maximum(records * record_.of_tensor_cores(), records * record_.of_schedulers(),
                     records * record_.of_shared_memory(width), stages_in(load) * lone_stage);
    const double refilling =
        stages_in(load) * (costs_.memory_latency_us + lone_stage) / tiling_.stages;
    const double fetching =
        soft_maximum(load.share * from_dram() * (1 + tail_share(load)), load.share * from_l2(),
                     into_sm(load), producing(load), refilling);
    return soft_maximum(computing, fetching + straggling(load));
  }

  [[nodiscard]] double weight_bytes() const {
    return ceil_div(static_cast<double>(problem_.n), layout::kStripChannels) *
           static_cast<double>(problem_.strip_records) * record_bytes(problem_.operands.format);
  }

  // These are fetched for each token of a record.
  [[nodiscard]] double x_bytes() const {
    return x_row_bytes(tiling_, problem_.operands) *
           (tiling_.loop == MainLoop::kSmallM ? costs_.small_x_share : 1);
  }

  [[nodiscard]] double from_dram() const {
    const double one_read = weight_bytes() / costs_.dram_bytes_per_us;
    if (problem_.operands.is_grouped) {
      const double missed = std::min(costs_.expert_reread_share, 1.0);
      return std::lerp(busy_experts(problem_), grid_.token_tiles, missed) * one_read;
    }
    double reads = 1;
    if (quantizes_x() && tiling_.loop != MainLoop::kMma) {
      const int stages = std::min(tiling_.stages, layout::kEarlyStages);
      const double staged = std::min(stages * tiling_.slices / records_, 1.0);
      reads -= std::min(costs_.prefetched_share, 1.0) * staged / whole_.rounds / grid_.token_tiles;
    }
    // Over several rounds, the blocks that read the same weights drift apart.
    if (whole_.rounds > 1) {
      const double missed = costs_.reread_share_per_gigabyte * weight_bytes() / kGigabyte;
      reads += std::min(missed, 1.0) * (grid_.token_tiles - 1);
    }
    return reads * one_read;
  }

  [[nodiscard]] double from_l2() const {
    const double rows =
        problem_.operands.is_grouped ? grid_.token_tiles * rows_ : static_cast<double>(problem_.m);
    const double x = blocks_side_by_side() * grid_.columns * rows *
                     static_cast<double>(problem_.strip_records) * x_bytes();
    // Reads of one line by nearby SMs at once are merged. Neighbouring blocks read the same
    // weights, unless they form a cluster or belong to different experts.
    const bool merges_weights = cluster_blocks(tiling_) == 1 && !problem_.operands.is_grouped;
    const double further_share = merges_weights ? std::min(costs_.unmerged_share, 1.0) : 1;
    const double weights = weight_bytes() * (1 + further_share * (grid_.token_tiles - 1));
    // Reads of x are merged most with few runs of tokens.
    const double x_merging = tiling_.cluster > 1 ? costs_.split_x_merging_factor / tiling_.cluster
                                                 : costs_.x_merging_factor;
    const double x_share = 1 / (1 + x_merging / grid_.token_tiles);
    return weights / costs_.l2_weight_bytes_per_us + x_share * x / costs_.l2_x_bytes_per_us;
  }

  [[nodiscard]] double into_sm(const Load& load) const {
    const double weights = load.strips * record_bytes(problem_.operands.format);
    return records_ * (weights + load.tiles * rows_ * x_bytes()) / costs_.inflow_bytes_per_us;
  }

  // One thread starts all the copies of a block of the wgmma loop.
  [[nodiscard]] double producing(const Load& load) const {
    if (tiling_.loop != MainLoop::kWgmma) return 0;
    const layout::Operands& operands = problem_.operands;
    const double x_copies = ceil_div(x_row_bytes(tiling_, operands), layout::kSwizzledRowBytes) +
                            (x_tail_bytes(tiling_, operands) > 0 ? 1 : 0);
    const double copies = load.strips / load.tiles + tiling_.slices * x_copies;
    const double slow_rows = problem_.rows_split_sectors ? load.tiles * records_ * rows_ : 0;
    return std::max(stages_in(load) * (costs_.producer_stage_us + costs_.copy_us * copies),
                    slow_rows * costs_.split_sector_row_us);
  }

  // SMs that keep many bytes in flight draw unevenly, unless the quicker ones take more blocks.
  [[nodiscard]] double tail_share(const Load& load) const {
    const double in_flight = tiling_.stages * tiling_.slices * load.strips / load.rounds *
                             record_bytes(problem_.operands.format);
    return (costs_.tail_share + costs_.tail_share_per_megabyte * in_flight / kMegabyte) /
           (is_persistent(tiling_) ? 1 : whole_.rounds);
  }

  // An SM with more strips than the mean is still fetching when the rest end.
  [[nodiscard]] double straggling(const Load& load) const {
    const double all_strips =
        strips_in(load.share * bands_in_first(grid_.tiles)) * k_parts_ * tiling_.multicast;
    const double beyond_mean = std::max(load.strips * problem_.multiprocessors - all_strips, 0.0);
    const double bytes = beyond_mean * records_ * record_bytes(problem_.operands.format);
    return costs_.uneven_share * bytes / grid_.token_tiles / costs_.dram_bytes_per_us;
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const layout::TileGrid& grid_;
  const Problem& problem_;
  const CostConstants& costs_;
  RecordCost record_;
  int k_parts_;     // This many blocks share a tile.
  double records_;  // Of each strip, in one block.
  double rows_;     // Of a full tile.
  Load whole_;
};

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
  const Estimate estimate(plan, problem, costs);
  return estimate.starting() + estimate.looping() + estimate.ending();
}

}  // namespace needlefish::cuda
