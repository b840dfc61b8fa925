// From values to output: activation, rounding and stores.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// The normal distribution function, to about 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
// erff() takes twice the instructions, and more registers than a large tile can spare.
NEEDLEFISH_DEVICE float normal_distribution(float value) {
  const float t = __fdividef(1, fmaf(0.2316419f, fabsf(value), 1));
  const float series =
      0.319381530f +
      t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.39894228f * __expf(-0.5f * value * value) * series * t;
  return value < 0 ? tail : 1 - tail;
}

template <Activation kActivation>
NEEDLEFISH_DEVICE float activate(float value) {
  if constexpr (kActivation == Activation::kRelu) return value < 0 ? 0 : value;  // Keeps a NaN.
  if constexpr (kActivation == Activation::kSilu) return __fdividef(value, 1 + __expf(-value));
  if constexpr (kActivation == Activation::kGelu) return value * normal_distribution(value);
  return value;
}

// Two adjacent channels, as y stores them.
template <Operands kOperands>
NEEDLEFISH_DEVICE u32 finished_pair(float even, float odd) {
  constexpr Activation kActivation = kOperands.activation;
  return Pair<kOperands.y>::round(activate<kActivation>(even), activate<kActivation>(odd)).bits;
}

template <class T>
struct alignas(8) ChannelPair {
  T even, odd;
};

// A lane's two channels of the chunk's first or second token.
template <class T>
NEEDLEFISH_DEVICE ChannelPair<T> token_of(ChunkOf<T> chunk, int token) {
  return token == 0 ? ChannelPair<T>{chunk.x, chunk.z} : ChannelPair<T>{chunk.y, chunk.w};
}

template <Operands kOperands>
NEEDLEFISH_DEVICE void store_pair(u16* output, u32 pair, bool has_odd) {
  if constexpr (kOperands.y_alignment >= 4) {
    *reinterpret_cast<u32*>(output) = pair;
  } else {
    output[0] = pair;
    if (has_odd) output[1] = pair >> 16;
  }
}

// A warp's place in the output: its first chunk's corner, and the token that it stops before.
struct Corner {
  int token;
  int token_end;
  int channel;
};

// Calls store(row, pair) for each of a lane's rows that is in the output, counting from its first.
// `chunk(i)` gives each chunk as it is needed, since there are no registers for a copy of them all.
template <int kChunks, class GetChunk, class Store>
NEEDLEFISH_DEVICE void for_each_row(int rows, GetChunk chunk, Store store) {
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const auto values = chunk(i);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (i * kChunkTokens + j < rows) store(i * kChunkTokens + j, token_of(values, j));
    }
  }
}

// Stores a warp's values straight from registers: 32 contiguous bytes of y for each token.
template <Operands kOperands, int kChunks, class GetChunk>
NEEDLEFISH_DEVICE void store_values(const LinearArguments& args, Corner corner, GetChunk chunk) {
  const int token = corner.token + lane_column(lane_index());
  const int channel = corner.channel + lane_channel(lane_index());
  if (channel >= args.n) return;
  u16* const first = args.y + static_cast<i64>(token) * args.n + channel;
  for_each_row<kChunks>(corner.token_end - token, chunk, [&](int row, ChannelPair<float> pair) {
    store_pair<kOperands>(first + static_cast<i64>(row) * args.n,
                          finished_pair<kOperands>(pair.even, pair.odd), channel + 1 < args.n);
  });
}

// Stores the sums of part blockIdx.y of K, for add_parts().
template <int kChunks, class GetChunk>
NEEDLEFISH_DEVICE void store_part(const LinearArguments& args, Corner corner, GetChunk chunk) {
  const int token = corner.token + lane_column(lane_index());
  const int channel = corner.channel + lane_channel(lane_index());
  if (channel >= args.n) return;
  using Sum = ChannelPair<decltype(chunk(0).x)>;
  const int pitch = ceil_div(args.n, 2);
  Sum* const first =
      static_cast<Sum*>(args.part_sums) + (blockIdx.y * args.m + token) * pitch + channel / 2;
  for_each_row<kChunks>(corner.token_end - token, chunk,
                        [&](int row, Sum pair) { first[row * pitch] = pair; });
}

}  // namespace needlefish::kernels
