// All that a main loop knows of a weight format. A decoder has
//
//   start(args, channel, expert)    before a lane's two channels are first decoded
//   load(place, step, slab)         to call for each step of a record in turn,
//   decode(step)                    and then the A fragment
//   sum_scales()                    with Scaling::kOnSums, the two channels' scales of this slot
//   unit(channel)                   what the even or odd channel's sums are finally multiplied by
//
// With Scaling::kByStrip, a main loop gets two decoders, and uses one of them for the whole strip.
#pragma once

#include "kernels/decode/decoder_16.cuh"
#include "kernels/decode/decoder_8.cuh"
#include "kernels/sources/marlin_decoder.cuh"
#include "kernels/sources/rows.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Scaling kScaling>
constexpr auto choose_decoder() {
  static_assert(kOperands.token_terms != TokenTerms::kScaleForEachRecord ||
                kScaling == Scaling::kOnSums);
  if constexpr (kOperands.format.order == Order::kMarlin) {
    return MarlinDecoder<kOperands>{};
  } else if constexpr (kOperands.format.order == Order::kRows) {
    return RowsDecoder<kOperands>{};
  } else if constexpr (kScaling == Scaling::kByStrip) {
    return DecoderByStrip<kOperands>{};
  } else if constexpr (bytes_of(kOperands.x) == 1) {
    return Decoder8<kOperands, kScaling>{};
  } else {
    return Decoder16<kOperands, kScaling>{};
  }
}

template <Operands kOperands, Scaling kScaling>
using Decoder = decltype(choose_decoder<kOperands, kScaling>());

template <RecordFormat kFormat>
using RecordPlace =
    Choose<kFormat.order == Order::kNative, NativePlace<kFormat>,
           Choose<kFormat.order == Order::kMarlin, MarlinPlace<kFormat>, RowsPlace<kFormat>>>;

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
