// What kernels are given at compile time, and the resources that follow from it.
#pragma once

#include "layout/base.h"
#include "layout/record.h"

namespace needlefish::layout {

enum class Activation : u8 { kNone, kRelu, kSilu, kGelu };

// What is computed.
struct Operands {
  Element x = Element::kBFloat16;
  RecordFormat format;
  Activation activation = Activation::kNone;
  int y_alignment = 16;  // In bytes, of every row: 2, 4 or 16.
};

enum class MainLoop : u8 { kSmallM, kWgmma, kMma };

// How it is computed. A block multiplies `tokens` rows by `width` units of channels, and K is split
// between the blocks of a cluster and, in each, between slices.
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
  int staged_tokens = 0;  // Output rows that leave through shared memory at a time; 0 for none.
  int token_warps = 1;    // Those shares, in the mma loop.
};

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kLineBytes = 128;  // cp.async is fastest between aligned lines.
inline constexpr int kSwizzledRowBytes = 128;
inline constexpr int kBoxInputs = kSwizzledRowBytes / 2;
inline constexpr int kChunkTokens = 8;           // A chunk is a slab's sums for 8 tokens:
inline constexpr int kChunkBytes = kLanes * 16;  // four floats a lane.

constexpr int k_splits(Tiling tiling) { return tiling.slices * tiling.cluster; }

constexpr int band_slabs(Tiling tiling) {
  return tiling.loop == MainLoop::kSmallM ? tiling.width : kStripSlabs;
}

constexpr int most_bands(Tiling tiling) {
  return tiling.loop == MainLoop::kSmallM ? 1 : tiling.width;
}

constexpr bool stages_output(Tiling tiling, Operands operands) {
  return tiling.staged_tokens > 0 && operands.y_alignment == 16;
}

// A block that has all of K and Hopper's producer takes one tile after another.
constexpr bool is_persistent(Tiling tiling) {
  return tiling.loop == MainLoop::kWgmma && k_splits(tiling) == 1;
}

// The warps that multiply.
constexpr int math_warps(Tiling tiling) {
  if (tiling.loop == MainLoop::kSmallM) return tiling.slices;
  const int strip_warps = tiling.loop == MainLoop::kWgmma ? kStripSlabs : tiling.token_warps;
  return tiling.slices * tiling.width * strip_warps;
}

// A scale with more bits than x's type is applied to a weight as the sum of two values of that
// type.
constexpr bool splits_scales(Operands operands) {
  const Element scale = operands.format.scale;
  return scale == Element::kFloat32 || (scale == Element::kFloat16 && operands.x != scale);
}

// That takes 64 more instructions a record. With few tokens it is cheaper to multiply unscaled
// weights, and to scale each slot's sums in fp32. wgmma must drain for that, so once is the limit.
constexpr bool scales_sums(Tiling tiling, Operands operands) {
  const int slots = operands.format.slots;
  if (!splits_scales(operands) || bytes_of(operands.format.zero_point) > 1) return false;
  if (tiling.loop == MainLoop::kWgmma) return slots == 1 && tiling.tokens <= 64;
  return slots * larger(tiling.tokens, kChunkTokens) <= 32;
}

// The registers that hold a wgmma consumer's sums.
constexpr int sum_registers(Tiling tiling, Operands operands) {
  return scales_sums(tiling, operands) ? tiling.tokens : tiling.tokens / 2;
}

// Registers a thread, if the wgmma loop's consumers get no more than the producer.
constexpr int even_share_of_registers(Tiling tiling) {
  const int warps_per_scheduler = ceil_div((math_warps(tiling) + 1) * tiling.blocks_per_sm, 4);
  return 512 / warps_per_scheduler / 8 * 8;
}

// Large tiles take registers from the producer, which must then be a whole warpgroup.
constexpr bool moves_registers(Tiling tiling, Operands operands) {
  return tiling.loop == MainLoop::kWgmma && tiling.blocks_per_sm == 1 &&
         sum_registers(tiling, operands) + 64 > even_share_of_registers(tiling);
}

constexpr int block_threads(Tiling tiling, Operands operands) {
  const int math_threads = math_warps(tiling) * kLanes;
  if (tiling.loop != MainLoop::kWgmma) return math_threads;
  return math_threads + (moves_registers(tiling, operands) ? kWarpgroupThreads : kLanes);
}

// One stage of x. A row for ldmatrix is padded, so that it meets no bank conflict.
inline constexpr int kPaddedRowBytes = kRecordInputs * 2 + 16;

constexpr int x_stage_bytes(Tiling tiling) {
  const int row_bytes = tiling.loop == MainLoop::kWgmma ? 2 * kSwizzledRowBytes : kPaddedRowBytes;
  return tiling.slices * round_up(tiling.tokens * row_bytes, kLineBytes);
}

constexpr int weight_stage_bytes(Tiling tiling, RecordFormat format) {
  if (tiling.loop == MainLoop::kWgmma) return tiling.slices * tiling.width * record_bytes(format);
  const int slabs = most_bands(tiling) * band_slabs(tiling);
  const int tails = most_bands(tiling) * round_up(tail_bytes(format), kLineBytes);
  return tiling.slices * (codes_offset(format, slabs) + tails);
}

// Where a block receives the partial sums of the chunks that it owns.
constexpr int inbox_bytes(Tiling tiling) {
  if (k_splits(tiling) == 1) return 0;
  const int chunks =
      most_bands(tiling) * band_slabs(tiling) * ceil_div(tiling.tokens, kChunkTokens);
  return ceil_div(chunks, tiling.cluster) * k_splits(tiling) * kChunkBytes;
}

// Byte offsets in a block's shared memory. x comes first, and the swizzled parts are at multiples
// of 1024. The cp.async loops interleave x and weights within the same bytes.
struct SharedPlan {
  int output;
  int weights;
  int inbox;
  int barriers;  // The inbox's, then a full and an empty one for each stage.
  int bytes;
  bool inbox_reuses_stages;  // A large one does, at the price of waiting for all to leave them.
};

constexpr SharedPlan plan_shared(Tiling tiling, RecordFormat format) {
  SharedPlan plan{};
  plan.output = tiling.stages * x_stage_bytes(tiling);
  plan.weights = plan.output + tiling.width * tiling.staged_tokens * kSwizzledRowBytes;
  const int stages_end = plan.weights + tiling.stages * weight_stage_bytes(tiling, format);
  plan.inbox_reuses_stages = inbox_bytes(tiling) * tiling.blocks_per_sm > 36 * 1024;
  plan.inbox = plan.inbox_reuses_stages ? 0 : stages_end;
  plan.barriers = larger(stages_end, plan.inbox + inbox_bytes(tiling));
  plan.bytes = plan.barriers + 8 * (1 + 2 * tiling.stages);
  return plan;
}

}  // namespace needlefish::layout
