#include "cuda/tuning/record_cost.h"

#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;
using layout::MainLoop;
using layout::Operands;
using layout::Scaling;
using layout::Tiling;

// A step of a table's codes takes 28.5 instructions with its scaling, or 12 with a pair table,
// where one of int4 takes 9. These are counted in the machine code, and not fitted.
constexpr double kTableDecodingFactor = 28.5 / 9;
constexpr double kPairTableDecodingFactor = 12.0 / 9;

int chunks_of(const Tiling& tiling) {
  return layout::ceil_div(tiling.tokens, layout::kChunkTokens);
}

bool is_wide(const Operands& operands) { return bytes_of(operands.x) == 2; }

bool is_sparse(const Tiling& tiling, const Operands& operands) {
  return operands.format.is_sparse || compresses_x(tiling, operands);
}

// Most strips of Scaling::kByStrip fold, so it counts as folding.
double dense_decoding_time(const Tiling& tiling, const Operands& operands,
                           const CostConstants& costs) {
  const layout::RecordFormat& format = operands.format;
  const bool in_weights = tiling.folds || scaling_of(tiling, operands) == Scaling::kInWeights;
  if (format.order == layout::Order::kMarlin && in_weights) {
    const double factor =
        looks_up_groups(format) ? costs.marlin_lookup_factor : costs.marlin_factor;
    return factor * costs.wide_decoding_us;
  }
  if (is_wide(operands)) {
    if (has_pair_table(tiling, format)) return kPairTableDecodingFactor * costs.wide_decoding_us;
    if (format.code == Code::kTable) return kTableDecodingFactor * costs.wide_decoding_us;
    const bool has_bytes = format.code == Code::kInt8 || format.code == Code::kFp8;
    return has_bytes ? costs.wide_byte_decoding_us : costs.wide_decoding_us;
  }
  if (is_direct(format.code)) return tiling.swaps ? 0 : costs.direct_decoding_us;
  if (format.order == layout::Order::kRows) return costs.row_order_factor * costs.int8_decoding_us;
  if (operands.x == Element::kInt8) {
    return in_weights ? costs.folded_int8_decoding_us : costs.int8_decoding_us;
  }
  return (in_weights ? costs.folded_fp8_factor : 1) * costs.fp8_decoding_us;
}

double chunk_scaling_time(const Tiling& tiling, const Operands& operands,
                          const CostConstants& costs) {
  if (is_wide(operands) || scaling_of(tiling, operands) != Scaling::kOnAccumulators) return 0;
  const layout::RecordFormat& format = operands.format;
  if (operands.token_parameters == layout::TokenParameters::kScaleForEachRecord && !tiling.swaps) {
    return costs.column_scaling_us;
  }
  if (is_sparse(tiling, operands) && format.scale == Element::kNone) return costs.sparse_scaling_us;
  if (tiling.swaps) return costs.swapped_scaling_us;
  if (operands.x == Element::kInt8) return format.slots * costs.int8_scaling_us;
  return is_direct(format.code) ? costs.fp8_scaling_us : costs.int4_fp8_scaling_us;
}

double dense_chunk_time(const Tiling& tiling, const Operands& operands,
                        const CostConstants& costs) {
  if (tiling.loop == MainLoop::kWgmma) {
    return is_wide(operands) ? costs.wgmma_chunk_us : costs.wgmma_byte_chunk_us;
  }
  return is_wide(operands) ? costs.mma_chunk_us : costs.mma_byte_chunk_us;
}

}  // namespace

RecordCost::RecordCost(const Tiling& tiling, const Operands& operands, const CostConstants& costs)
    : tiling_(tiling),
      operands_(operands),
      costs_(costs),
      decoding_(dense_decoding_time(tiling, operands, costs)),
      scaling_(chunks_of(tiling) * chunk_scaling_time(tiling, operands, costs)),
      multiplying_(chunks_of(tiling) * dense_chunk_time(tiling, operands, costs)) {
  if (is_sparse(tiling, operands)) {
    decoding_ *= costs.sparse_decoding_factor;
    multiplying_ *= costs.sparse_chunk_factor;
  }
}

double RecordCost::of_schedulers() const {
  if (tiling_.loop != MainLoop::kWgmma) return of_mma_sync();
  const double issue_share = is_wide(operands_) ? costs_.wide_issue_share : costs_.byte_issue_share;
  const double work = decoding_ + scaling_ + issue_share * multiplying_;
  return scaling_ > 0 && !tiling_.swaps ? work + (passes() - 1) * costs_.pass_us : work;
}

// Both operands are written once, and read by each warpgroup that multiplies them. A pair table is
// read for every weight.
double RecordCost::of_shared_memory(double strips) const {
  if (tiling_.loop != MainLoop::kWgmma) return 0;
  const double weights = record_bytes(operands_.format);
  const double x = tiling_.tokens * x_row_bytes(tiling_, operands_);
  const double read =
      tiling_.swaps ? math_warpgroups(tiling_) * weights + passes() * x / strips : weights + x;
  const double pairs = has_pair_table(tiling_, operands_.format)
                           ? layout::kStripChannels * layout::kRecordInputs * bytes_of(operands_.x)
                           : 0;
  return (weights + x / strips + read + pairs) / costs_.shared_bytes_per_us;
}

double RecordCost::of_lone_stage(double strips) const {
  if (tiling_.loop != MainLoop::kWgmma) {
    const double work = of_mma_sync() * band_slabs(tiling_) / tiling_.strip_warps;
    return tiling_.loop == MainLoop::kMma
               ? costs_.mma_stage_us + costs_.mma_stage_factor * work * strips / tiling_.width
               : costs_.small_stage_us + costs_.small_stage_factor * work;
  }
  // Real weights have a few strips that do not fold. Alone in its tile, such a strip has no other
  // warpgroup to hide its passes, and its block ends long after the rest.
  const bool waits_for_exact_road = strips < 2 && overlaps_passes(tiling_, operands_);
  const double scaling =
      waits_for_exact_road ? chunks_of(tiling_) * costs_.int8_scaling_us : scaling_;
  // These wait for each record's wgmmas before they start on the next.
  if (scaling > 0 || is_sparse(tiling_, operands_)) {
    const double records = tiling_.swaps ? strips / math_warpgroups(tiling_) : 1;
    return costs_.drained_stage_us + records * (costs_.drained_decoding_factor * decoding_ +
                                                costs_.drained_multiplying_factor * multiplying_ +
                                                costs_.lone_scaling_factor * scaling);
  }
  const double decoding = costs_.lone_decoding_factor * decoding_;
  if (!is_wide(operands_)) {
    return costs_.byte_stage_us + decoding + costs_.byte_multiplying_factor * multiplying_;
  }
  const bool is_cramped = math_warps(tiling_) == 16 && tiling_.tokens > 96;
  return (is_cramped ? costs_.cramped_stage_us : costs_.wide_stage_us) + decoding +
         costs_.wide_multiplying_factor * multiplying_;
}

// The same warps copy x, decode, multiply and scale.
double RecordCost::of_mma_sync() const {
  const double strips = most_bands(tiling_) * band_slabs(tiling_) / double{layout::kStripSlabs};
  const double copying =
      tiling_.tokens * x_row_bytes(tiling_, operands_) / strips / costs_.mma_copying_bytes_per_us;
  const int decoders = tiling_.strip_warps / slab_warps(tiling_, operands_);
  const double decoding =
      decoders * decoding_ * (is_direct(operands_.format.code) ? costs_.mma_direct_factor : 1) *
      (tiling_.loop == MainLoop::kMma ? costs_.mma_decoding_factor : costs_.small_decoding_factor);
  // Hopper's mma.sync widens FP8 to 16 bits first.
  const double widening =
      operands_.x == Element::kFloat8E4M3
          ? costs_.mma_widening_us + costs_.mma_widening_chunk_us * chunks_of(tiling_)
          : 0;
  return copying + decoding + widening + multiplying_ + costs_.mma_scaling_factor * scaling_;
}

int RecordCost::passes() const {
  return layout::ceil_div(accumulator_columns(tiling_), pass_columns(tiling_, operands_));
}

}  // namespace needlefish::cuda
