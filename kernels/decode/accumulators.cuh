// The types that a main loop accumulates in, and the steps that add a scaled product to them.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// Products are what the tensor cores return. An AccumulatorChunk is what a main loop ends with.
template <Operands kOperands>
using Products = ChunkOf<Product<kOperands.x>>;

template <Operands kOperands, Scaling kScaling>
using AccumulatorChunk = Choose<may_scale_accumulators(kScaling), Chunk, Products<kOperands>>;

NEEDLEFISH_DEVICE Chunk to_floats(ChunkOf<int> accumulators) {
  return {__int2float_rn(accumulators.x), __int2float_rn(accumulators.y),
          __int2float_rn(accumulators.z), __int2float_rn(accumulators.w)};
}

// A step of 8-bit x may span two slots. Their products need different scales, so the step is
// multiplied once for each slot, with zeros in the other half of the fragment.
constexpr int step_slots(RecordFormat format) {
  return ceil_div(format.slots, record_steps(format));
}

NEEDLEFISH_DEVICE Fragment only_half(Fragment a, int half) {
  return half == 0 ? Fragment{a.word[0], a.word[1], 0, 0} : Fragment{0, 0, a.word[2], a.word[3]};
}

// The result holds the scales of a lane's two tokens in a chunk, if each record of x has its own.
// `x_scales` is their address.
template <Operands kOperands>
NEEDLEFISH_DEVICE float2 token_scales(SharedAddress x_scales, int chunk) {
  if constexpr (kOperands.token_parameters != TokenParameters::kScaleForEachRecord) return {1, 1};
  return load_shared<float2>(x_scales + (chunk * kChunkTokens + lane_column(lane_index())) * 4);
}

// A product is scaled by its row and column, and added to the accumulator, for
// Scaling::kOnAccumulators.
template <class T>
NEEDLEFISH_DEVICE void add_product(Chunk& total, ChunkOf<T> slot, float2 rows, float2 columns) {
  total = {fmaf(slot.x, rows.x * columns.x, total.x), fmaf(slot.y, rows.x * columns.y, total.y),
           fmaf(slot.z, rows.y * columns.x, total.z), fmaf(slot.w, rows.y * columns.y, total.w)};
}

}  // namespace needlefish::kernels
