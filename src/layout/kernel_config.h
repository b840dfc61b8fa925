// A kernel's compile-time configuration, and the resources that follow from it.
#pragma once

#include "layout/base.h"
#include "layout/foreign.h"
#include "layout/record.h"

namespace needlefish::layout {

// These match the activations of needlefish/linear.h.
enum class Activation : u8 {
  kNone,
  kRelu,
  kSilu,
  kGelu,
  kRelu2,
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kSwigluClamped,
  kSwigluLimit10
};

// A quantised x comes with these parameters.
enum class TokenParameters : u8 { kNone, kScale, kScaleAndZeroPoint, kScaleForEachRecord };

// Operands say what a kernel computes.
struct Operands {
  // This is x's type as the tensor cores take it: 16-bit, kInt8 or kFloat8E4M3.
  Element x = Element::kBFloat16;
  RecordFormat format;
  TokenParameters token_parameters = TokenParameters::kNone;
  // This leaves FP8 accumulators in the tensor cores, which keep about 14 bits, and lets every
  // strip fold.
  bool fast_accum = false;
  Element y = Element::kBFloat16;  // The bias has this type too.
  Activation activation = Activation::kNone;
  int y_alignment = 16;        // Every row of y is aligned to this many bytes: 2, 4 or 16.
  bool x_is_pruned = false;    // The quantiser prunes x to 2:4, and can therefore compress it.
  bool is_grouped = false;     // Each of several experts takes its own rows of x.
  bool quantizes_y = false;    // y becomes the next layer's -ag128 codes. See can_quantize_y().
  bool follows_norm = false;   // A 16-bit x comes from normalize(), which runs just before.
  bool adds_residual = false;  // y_alignment then holds for the residual too.

  constexpr bool operator==(const Operands&) const = default;
};

// With a gated activation, a lane's two channels are a gate and its value, and make one output.
constexpr bool is_gated(Operands operands) { return operands.activation >= Activation::kSwiglu; }

constexpr int output_column(Operands operands, int channel) {
  return is_gated(operands) ? channel >> 1 : channel;
}

enum class MainLoop : u8 { kSmallM, kWgmma, kMma };

// A Tiling says how it computes. A block multiplies `tokens` rows by `width` units of channels, and
// K is split between the blocks of a cluster and, in each, between slices.
//
//             a unit is   a slice is                   a band of the tile grid is
//   small M   a slab      one warp for all the slabs   the whole width: 1, 2 or 4 slabs
//   wgmma     a strip     a warpgroup for each strip   a strip, so tiles may be narrower
//   mma       a strip     a warp for each strip and    the same
//                         each share of the tokens
struct Tiling {
  MainLoop loop = MainLoop::kWgmma;
  int tokens = 0;
  int width = 1;
  int slices = 1;
  int cluster = 1;
  int blocks_per_sm = 1;
  int stages = 2;
  int staged_tokens = 0;  // This many rows of y leave through shared memory at a time, or none.
  int strip_warps = 1;    // In the mma loop, this many warps share a strip. See slab_warps().
  bool swaps = false;     // x is the A operand, and a warpgroup takes 64 tokens of all strips.
  bool folds = false;     // See can_fold().
  // This many persistent blocks take neighbouring tokens, and multicast their weights.
  int multicast = 1;
  // A pair of blocks takes a tile of up to twice the width, less one. See half_of().
  bool shares_strip = false;
};

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;  // A wgmma's A operand has this many rows.
inline constexpr int kSwizzledRowBytes = 128;
inline constexpr int kChunkTokens = 8;           // A chunk is a slab's accumulators for 8 tokens:
inline constexpr int kChunkBytes = kLanes * 16;  // four floats a lane.

constexpr int k_splits(Tiling tiling) { return tiling.slices * tiling.cluster; }

constexpr int cluster_blocks(Tiling tiling) {
  return tiling.cluster * tiling.multicast * (tiling.shares_strip ? 2 : 1);
}

constexpr int band_slabs(Tiling tiling) {
  return tiling.loop == MainLoop::kSmallM ? tiling.width : kStripSlabs;
}

constexpr int most_bands(Tiling tiling) {
  if (tiling.shares_strip) return 2 * tiling.width - 1;
  return tiling.loop == MainLoop::kSmallM ? 1 : tiling.width;
}

constexpr bool stages_output(Tiling tiling, Operands operands) {
  return tiling.staged_tokens > 0 && operands.y_alignment == 16;
}

// A strip's outputs for one token take this many bytes.
constexpr int staged_row_bytes(Operands operands) {
  return output_column(operands, kStripChannels) * bytes_of(operands.y);
}

// TMA stores a box of this many tokens. If the tiling swaps, each warp stores its own box.
constexpr int staged_box_tokens(Tiling tiling) {
  return tiling.swaps ? kWarpgroupRows / 4 : tiling.staged_tokens;
}

// Only the A operand can be sparse. Other tilings take a pruned x with its zeros.
constexpr bool compresses_x(Tiling tiling, Operands operands) {
  return operands.x_is_pruned && tiling.swaps;
}

// A gated y can be quantised where a tile is exactly one group wide: four strips. The four lanes
// that share a token then hold its whole group.
constexpr bool can_quantize_y(Tiling tiling, Operands operands) {
  return tiling.swaps && operands.is_grouped && is_gated(operands) && operands.y_alignment == 16 &&
         output_column(operands, tiling.width * kStripChannels) == kRecordInputs;
}

// A persistent block takes one tile after another. It needs Hopper's producer, and all of K.
constexpr bool is_persistent(Tiling tiling) {
  return tiling.loop == MainLoop::kWgmma && k_splits(tiling) == 1 && !tiling.shares_strip;
}

// In these kernels wgmma's A is sparse and needs no decoding, and no product needs a scale before
// the epilogue.
constexpr bool has_direct_sparse_a(Tiling tiling, Operands operands) {
  const RecordFormat format = operands.format;
  return compresses_x(tiling, operands) ||
         (format.is_sparse && is_direct(format.code) && format.scale == Element::kNone &&
          operands.token_parameters != TokenParameters::kScaleForEachRecord);
}

// Two sparse records add as many products as a dense one, so FP8 loses no more if it promotes once
// for both. Small tiles wait on memory, and cannot spare the second stage.
constexpr bool takes_stage_pairs(Tiling tiling, Operands operands) {
  return has_direct_sparse_a(tiling, operands) && is_persistent(tiling) && tiling.tokens >= 64;
}

// Math warps are those that multiply.
constexpr int math_warps(Tiling tiling) {
  if (tiling.loop == MainLoop::kSmallM) return tiling.slices;
  if (tiling.swaps) return tiling.tokens / kWarpgroupRows * kStripSlabs;
  const int strip_warps = tiling.loop == MainLoop::kWgmma ? kStripSlabs : tiling.strip_warps;
  return tiling.slices * tiling.width * strip_warps;
}

constexpr int math_warpgroups(Tiling tiling) { return math_warps(tiling) / 4; }

// A scale with more bits than x's type is applied to a weight as the sum of two values of that
// type. Tables and two-level scales take long enough to decode, so their scales are rounded.
constexpr bool splits_scales(Operands operands) {
  if (operands.format.code == Code::kTable || has_two_levels(operands.format)) return false;
  const Element scale = operands.format.scale;
  return scale == Element::kFloat32 || (scale == Element::kFloat16 && operands.x != scale);
}

// A kernel applies group scales in one of these ways.
enum class Scaling : u8 {
  kNone,            // There are none, and the tensor cores keep the accumulators to the end.
  kInWeights,       // The decoder scales each weight.
  kOnAccumulators,  // Each slot's products are scaled and accumulated in fp32.
  kByStrip,         // Strips with kFoldsClosely take kInWeights, and the others kOnAccumulators.
};

constexpr bool may_scale_accumulators(Scaling scaling) {
  return scaling == Scaling::kOnAccumulators || scaling == Scaling::kByStrip;
}

constexpr Scaling scaling_of(Tiling tiling, Operands operands) {
  const RecordFormat format = operands.format;
  if (format.scale == Element::kNone) {
    // The tensor cores truncate FP8 accumulators, so those are promoted to fp32. Positive products
    // lose 0.07% if that is done after each record, and 0.21% after two.
    const bool promotes =
        operands.x == Element::kFloat8E4M3 && (!operands.fast_accum || tiling.swaps);
    return promotes || operands.token_parameters == TokenParameters::kScaleForEachRecord
               ? Scaling::kOnAccumulators
               : Scaling::kNone;
  }
  // The kernels that such a weight was stored for round it so.
  if (is_foreign(format)) return Scaling::kInWeights;
  if (bytes_of(operands.x) == 1) {
    if (!tiling.folds) return Scaling::kOnAccumulators;
    return operands.fast_accum ? Scaling::kInWeights : Scaling::kByStrip;
  }
  // A split scale takes 64 more instructions a record, so with few tokens it is cheaper to scale
  // the accumulators. wgmma must drain for that, which it can afford only once a record.
  const bool few_tokens = tiling.loop == MainLoop::kWgmma
                              ? format.slots == 1 && tiling.tokens <= 64
                              : format.slots * larger(tiling.tokens, kChunkTokens) <= 32;
  return splits_scales(operands) && bytes_of(format.zero_point) <= 1 && few_tokens
             ? Scaling::kOnAccumulators
             : Scaling::kInWeights;
}

// A shared strip is multiplied one record at a time. Some kernels would then repeat work that they
// can do only once: ordering a foreign weight's channels, or making floats of a folded strip's
// sums.
constexpr bool can_share_strip(Tiling tiling, Operands operands) {
  return tiling.tokens % (2 * kChunkTokens) == 0 && !is_foreign(operands.format) &&
         !operands.is_grouped && scaling_of(tiling, operands) != Scaling::kByStrip &&
         !has_direct_sparse_a(tiling, operands);
}

// In the mma loop, this many of the warps that share a strip divide its slabs, so that they decode
// different weights. The rest divide the tokens. A kernel that scales accumulators has no registers
// for so many tokens.
constexpr int slab_warps(Tiling tiling, Operands operands) {
  return may_scale_accumulators(scaling_of(tiling, operands)) ? 1 : smaller(tiling.strip_warps, 2);
}

// In the mma loop each scheduler has one strip, so a narrow tile is no quicker than a wide one.
// These kernels deal its slabs out again, three to a scheduler.
constexpr bool spreads_narrow_tiles(Tiling tiling, Operands operands) {
  return tiling.loop == MainLoop::kMma && tiling.width == 4 && math_warps(tiling) == 8 &&
         slab_warps(tiling, operands) == 2 && !operands.is_grouped && !is_foreign(operands.format);
}

// Sparse wgmmas are so short that promoting takes much of the time, unless it overlaps them. Dense
// ones gain nothing from turns.
constexpr bool takes_turns(Tiling tiling, Operands operands) {
  return takes_stage_pairs(tiling, operands) && !tiling.swaps &&
         scaling_of(tiling, operands) == Scaling::kOnAccumulators;
}

// A thread has this many registers if the wgmma loop's consumers get no more than the producer.
constexpr int even_share_of_registers(Tiling tiling) {
  const int warps_per_scheduler = ceil_div((math_warps(tiling) + 1) * tiling.blocks_per_sm, 4);
  return 512 / warps_per_scheduler / 8 * 8;
}

// A consumer thread has this many registers if it takes all that the producer can give up.
constexpr int most_consumer_registers(Tiling tiling) {
  constexpr int kLeastForProducer = 32;
  const int share = even_share_of_registers(tiling);
  if (tiling.blocks_per_sm > 1) return share;
  return smaller(share + (share - kLeastForProducer) / math_warpgroups(tiling) / 8 * 8, 256);
}

// Beside its accumulators and products, a consumer of 8-bit x needs this many registers for
// fragments, parameters and addresses.
constexpr int working_registers(Tiling tiling, Operands operands) {
  return k_splits(tiling) > 1 && !is_direct(operands.format.code) ? 40 : 32;
}

// The columns of a consumer's accumulators are tokens or, if the tiling swaps, channels.
constexpr int accumulator_columns(Tiling tiling) {
  return tiling.swaps ? tiling.width * kStripChannels : tiling.tokens;
}

// These consumers start each pass before they have scaled the last, in a second set of products.
// With more warpgroups, the others keep the tensor cores busy meanwhile.
constexpr bool overlaps_passes(Tiling tiling, Operands operands) {
  return scaling_of(tiling, operands) == Scaling::kByStrip && math_warpgroups(tiling) <= 2 &&
         tiling.tokens > 128;
}

// A consumer that scales its products multiplies this many columns at a time. A large tile has no
// registers for all of its products beside its accumulators, so it makes several passes over a
// record.
constexpr int pass_columns(Tiling tiling, Operands operands) {
  const int columns = accumulator_columns(tiling);
  if (scaling_of(tiling, operands) == Scaling::kByStrip) {
    // A kernel with two roads needs a few more registers, and ptxas does not pack passes tightly.
    const int margin = operands.format.is_sparse || operands.format.slots > 1 ? 16 : 8;
    const int spare = most_consumer_registers(tiling) - columns / 2 -
                      working_registers(tiling, operands) - margin;
    if (2 * spare >= columns && !overlaps_passes(tiling, operands)) return columns;
    const int room = overlaps_passes(tiling, operands) ? spare : 2 * spare;
    return room >= 64 && math_warpgroups(tiling) < 4 ? 64 : 32;
  }
  // Int4 is slow to decode to FP8, so the largest tile is worth having.
  const bool is_slow = operands.format.code == Code::kInt4ToFp8 && !operands.format.is_sparse &&
                       !operands.is_grouped && operands.token_parameters == TokenParameters::kScale;
  const bool halves = tiling.swaps ? !compresses_x(tiling, operands) : is_slow;
  return halves && columns == 256 ? 128 : columns;
}

// These registers hold a wgmma consumer's accumulators, and any products that are added to them.
constexpr int accumulator_registers(Tiling tiling, Operands operands) {
  if (!may_scale_accumulators(scaling_of(tiling, operands))) return accumulator_columns(tiling) / 2;
  const int product_sets = overlaps_passes(tiling, operands) ? 2 : 1;
  return (accumulator_columns(tiling) + product_sets * pass_columns(tiling, operands)) / 2;
}

// Large tiles take registers from the producer, which must then be a whole warpgroup.
constexpr bool moves_registers(Tiling tiling, Operands operands) {
  return tiling.loop == MainLoop::kWgmma && tiling.blocks_per_sm == 1 &&
         accumulator_registers(tiling, operands) + 64 > even_share_of_registers(tiling);
}

// Moved registers come out of what the block was launched with.
constexpr int consumer_registers(Tiling tiling, Operands operands) {
  return moves_registers(tiling, operands) ? most_consumer_registers(tiling)
                                           : even_share_of_registers(tiling);
}

constexpr int producer_registers(Tiling tiling, Operands operands) {
  const int share = even_share_of_registers(tiling);
  return share - (consumer_registers(tiling, operands) - share) * math_warpgroups(tiling);
}

constexpr int spare_registers(Tiling tiling, Operands operands) {
  return consumer_registers(tiling, operands) - accumulator_registers(tiling, operands);
}

constexpr int block_threads(Tiling tiling, Operands operands) {
  const int math_threads = math_warps(tiling) * kLanes;
  if (tiling.loop != MainLoop::kWgmma) return math_threads;
  return math_threads + (moves_registers(tiling, operands) ? kWarpgroupThreads : kLanes);
}

}  // namespace needlefish::layout
