// The layout of a block's shared memory, for each main loop.
#pragma once

#include "layout/kernel_config.h"

namespace needlefish::layout {

constexpr int x_record_bytes(Operands operands) { return kRecordInputs * bytes_of(operands.x); }

// A row for ldmatrix is padded, so that it meets no bank conflict.
constexpr int padded_row_bytes(Operands operands) { return x_record_bytes(operands) + 16; }

// For each token, a stage holds a record's values, and then any scale or metadata of its own.
constexpr int x_row_bytes(Tiling tiling, Operands operands) {
  return x_record_bytes(operands) / (compresses_x(tiling, operands) ? 2 : 1);
}

constexpr int x_tail_bytes(Tiling tiling, Operands operands) {
  if (compresses_x(tiling, operands)) return kTokenMetadataBytes;
  return operands.token_parameters == TokenParameters::kScaleForEachRecord ? 4 : 0;
}

// The next three functions give bytes for one slice of one stage.
constexpr int x_slice_bytes(Tiling tiling, Operands operands) {
  const bool swizzled = tiling.loop == MainLoop::kWgmma;
  const int row = swizzled ? x_row_bytes(tiling, operands) : padded_row_bytes(operands);
  return round_up(tiling.tokens * row, kLineBytes);
}

constexpr int x_tails_slice_bytes(Tiling tiling, Operands operands) {
  return round_up(tiling.tokens * x_tail_bytes(tiling, operands), kLineBytes);
}

constexpr int weight_slice_bytes(Tiling tiling, RecordFormat format) {
  if (tiling.loop == MainLoop::kWgmma) return tiling.width * record_bytes(format);
  return most_bands(tiling) *
         (codes_offset(format, band_slabs(tiling)) + round_up(tail_bytes(format), kLineBytes));
}

// The token table holds a tile's token scales, and then their zero points.
constexpr int token_table_bytes(Tiling tiling, Operands operands) {
  if (tiling.swaps) return 0;  // A lane has only two tokens.
  const int column = round_up(tiling.tokens, kChunkTokens) * 4;
  if (operands.token_parameters == TokenParameters::kScale) return column;
  return operands.token_parameters == TokenParameters::kScaleAndZeroPoint ? 2 * column : 0;
}

// The reduction buffer receives the partial results of split-K, or of a shared strip, for the
// chunks that the block owns.
constexpr int reduction_buffer_bytes(Tiling tiling) {
  if (tiling.shares_strip) return kStripSlabs * tiling.tokens / 2 / kChunkTokens * kChunkBytes;
  if (k_splits(tiling) == 1) return 0;
  const int chunks =
      most_bands(tiling) * band_slabs(tiling) * ceil_div(tiling.tokens, kChunkTokens);
  return ceil_div(chunks, tiling.cluster) * k_splits(tiling) * kChunkBytes;
}

// The epilogue's parameters for two channels take this many bytes, where one thread loads them and
// another uses them.
inline constexpr int kChannelPairBytes = 24;

constexpr int channel_pairs(Tiling tiling) {
  return most_bands(tiling) * band_slabs(tiling) * kSlabChannels / 2;
}

// The producer describes a tile of experts to the consumers in this many bytes.
inline constexpr int kExpertTileBytes = 16;

// A table's codes are looked up in pairs, in shared memory, by blocks that have the room and enough
// work to repay filling it. Each lane has a word for each of the 256 pairs.
inline constexpr int kPairTableBytes = 256 * kLanes * 4;

constexpr bool has_pair_table(Tiling tiling, RecordFormat format) {
  return format.code == Code::kTable && tiling.loop == MainLoop::kWgmma &&
         tiling.blocks_per_sm <= 2;
}

// The members are byte offsets. x comes first, and the swizzled parts are at multiples of 1024. The
// cp.async loops interleave x, weights and x's tails within the same bytes.
struct SharedPlan {
  int output;
  int weights;
  int x_tails;
  int pair_table;
  int reduction_buffer;
  int channel_table;
  int token_tables;  // Each warpgroup that stores its own strip has one, or else the block has.
  int expert_tiles;  // Each stage has one.
  // The reduction's barrier comes first, then a full and an empty one for each stage.
  int barriers;
  int bytes;
  // A large buffer reuses the stages, and must wait for all warps to leave them.
  bool reduction_reuses_stages;
};

constexpr SharedPlan plan_shared(Tiling tiling, Operands operands) {
  const int slices = tiling.stages * tiling.slices;
  SharedPlan plan{};
  plan.output = slices * x_slice_bytes(tiling, operands);
  plan.weights = plan.output + math_warpgroups(tiling) * tiling.staged_tokens * kSwizzledRowBytes;
  plan.x_tails = plan.weights + slices * weight_slice_bytes(tiling, operands.format);
  plan.pair_table = plan.x_tails + slices * x_tails_slice_bytes(tiling, operands);
  const int stages_end =
      plan.pair_table + (has_pair_table(tiling, operands.format) ? kPairTableBytes : 0);
  plan.reduction_reuses_stages = reduction_buffer_bytes(tiling) * tiling.blocks_per_sm > 36 * 1024;
  plan.reduction_buffer = plan.reduction_reuses_stages ? 0 : stages_end;
  plan.channel_table = plan.reduction_buffer + reduction_buffer_bytes(tiling);
  const int channel_tables =
      tiling.swaps ? math_warpgroups(tiling) : (k_splits(tiling) > 1 ? 1 : 0);
  const int channel_bytes = channel_tables * channel_pairs(tiling) * kChannelPairBytes;
  plan.token_tables = larger(stages_end, plan.channel_table + channel_bytes);
  const bool stores_by_strip = tiling.loop == MainLoop::kWgmma && k_splits(tiling) == 1;
  const int token_tables = stores_by_strip ? tiling.width : 1;
  plan.expert_tiles = plan.token_tables + token_tables * token_table_bytes(tiling, operands);
  plan.barriers = plan.expert_tiles + (operands.is_grouped ? tiling.stages * kExpertTileBytes : 0);
  plan.bytes = plan.barriers + 8 * (1 + 2 * tiling.stages);
  return plan;
}

}  // namespace needlefish::layout
