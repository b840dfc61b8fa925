// The types that a main loop accumulates in, and the steps that add a scaled product to them.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// What the tensor cores give, and what a main loop ends with.
template <Operands kOperands>
using Products = ChunkOf<Product<kOperands.x>>;

template <Operands kOperands, Scaling kScaling>
using Sums = Choose<may_scale_sums(kScaling), Chunk, Products<kOperands>>;

NEEDLEFISH_DEVICE Chunk to_floats(ChunkOf<int> sums) {
  return {__int2float_rn(sums.x), __int2float_rn(sums.y), __int2float_rn(sums.z),
          __int2float_rn(sums.w)};
}

// A step of 8-bit x may span two slots. To scale their sums apart, it is multiplied once for each,
// with zeros in the other's half of the fragment.
constexpr int step_slots(RecordFormat format) {
  return ceil_div(format.slots, record_steps(format));
}

NEEDLEFISH_DEVICE Fragment only_half(Fragment a, int half) {
  return half == 0 ? Fragment{a.word[0], a.word[1], 0, 0} : Fragment{0, 0, a.word[2], a.word[3]};
}

// Of a lane's two tokens in a chunk. `x_scales` is where a record has them, if it does.
template <Operands kOperands>
NEEDLEFISH_DEVICE float2 token_scales(SharedAddress x_scales, int chunk) {
  if constexpr (kOperands.token_terms != TokenTerms::kScaleForEachRecord) return {1, 1};
  return load_shared<float2>(x_scales + (chunk * kChunkTokens + lane_column(lane_index())) * 4);
}

// For Scaling::kOnSums. The scales are those of the chunk's two rows and two columns.
template <class T>
NEEDLEFISH_DEVICE void add_product(Chunk& total, ChunkOf<T> slot, float2 rows, float2 columns) {
  total = {fmaf(slot.x, rows.x * columns.x, total.x), fmaf(slot.y, rows.x * columns.y, total.y),
           fmaf(slot.z, rows.y * columns.x, total.z), fmaf(slot.w, rows.y * columns.y, total.w)};
}

}  // namespace needlefish::kernels
