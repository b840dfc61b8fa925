// These functions store y, or partial results of split-K, straight from registers.
#pragma once

#include "kernels/epilogue/activation.cuh"
#include "kernels/epilogue/residual.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/mma.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

template <class T>
struct alignas(8) ChannelPair {
  T even, odd;
};

// The result holds a lane's two channels for the chunk's first or second token.
template <class T>
NEEDLEFISH_DEVICE ChannelPair<T> token_of(ChunkOf<T> chunk, int token) {
  return token == 0 ? ChannelPair<T>{chunk.x, chunk.z} : ChannelPair<T>{chunk.y, chunk.w};
}

template <Operands kOperands>
NEEDLEFISH_DEVICE u16* output_at(const LinearArguments& args, int token, int channel) {
  return args.y + static_cast<i64>(token) * output_column(kOperands, args.n) +
         output_column(kOperands, channel);
}

template <Operands kOperands>
NEEDLEFISH_DEVICE void store_pair(u16* output, u32 pair, bool is_inside, bool has_odd) {
  if constexpr (is_gated(kOperands)) {
    store_if(is_inside, output, pair);
  } else if constexpr (kOperands.y_alignment >= 4) {
    store_if(is_inside, reinterpret_cast<u32*>(output), pair);
  } else {
    store_if(is_inside, output, pair);
    store_if(is_inside && has_odd, output + 1, pair >> 16);
  }
}

// A warp's first chunk starts at this token and channel of y. The warp stores up to `token_end`.
struct OutputOrigin {
  int token;
  int token_end;
  int channel;
  int token_begin = 0;  // An expert's rows may begin after `token`.
};

// Calls store(row, pair) for each of a lane's rows, counting from its first, and for a few beyond
// `rows`. `chunk(i)` gives each chunk as it is needed: there are no registers for a copy of all.
template <int kChunks, class GetChunk, class Store>
NEEDLEFISH_DEVICE void for_each_row(int rows, GetChunk chunk, Store store) {
  constexpr int kInterleavedChunks = 4;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (i > 0 && i % kInterleavedChunks == 0 && i * kChunkTokens >= rows) return;
    const auto values = chunk(i);
#pragma unroll
    for (int j = 0; j < 2; ++j) store(i * kChunkTokens + j, token_of(values, j));
  }
}

// This form stores y as [n][m]. A channel's tokens in a chunk fill half of a sector. Where it can,
// a pair of lanes therefore trades halves of two chunks, and stores whole sectors.
template <Operands kOperands, int kChunks, class GetChunk>
NEEDLEFISH_DEVICE void store_transposed(const LinearArguments& args, OutputOrigin origin,
                                        GetChunk chunk) {
  static_assert(!kOperands.adds_residual);
  constexpr bool kTrades = kChunks % 2 == 0 && kOperands.y_alignment == 16;
  const int lane = lane_index();
  const bool is_odd = lane % 2 == 1;
  const int token = origin.token + lane_column(lane) + (kTrades && is_odd ? kChunkTokens - 2 : 0);
#pragma unroll
  for (int i = 0; i < kChunks; i += kTrades ? 2 : 1) {
    const Chunk first = chunk(i);
    const Chunk second = kTrades ? chunk(i + 1) : first;
    const int column = token + i * kChunkTokens;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto pair = [&](Chunk values) {
        return j == 0 ? finished_pair<kOperands>(values.x, values.y, /*residual=*/0)
                      : finished_pair<kOperands>(values.z, values.w, /*residual=*/0);
      };
      const int channel = origin.channel + transposed_channel(lane_channel(lane) + j);
      const bool is_inside = channel < args.n && column < origin.token_end;
      u16* const output = args.y + static_cast<i64>(channel) * args.m + column;
      if constexpr (kTrades) {
        const u32 other = __shfl_xor_sync(~0u, is_odd ? pair(first) : pair(second), 1);
        const uint2 four = is_odd ? uint2{other, pair(second)} : uint2{pair(first), other};
        if (is_inside) *reinterpret_cast<uint2*>(output) = four;
      } else {
        store_pair<kOperands>(output, pair(first), is_inside, column + 1 < origin.token_end);
      }
    }
  }
}

// A warp stores 32 contiguous bytes of y for each token, or 16 if they are gated.
template <Operands kOperands, int kChunks, class GetChunk>
NEEDLEFISH_DEVICE void store_values(const LinearArguments& args, OutputOrigin origin,
                                    GetChunk chunk) {
  if constexpr (transposes_output(kOperands.format)) {
    return store_transposed<kOperands, kChunks>(args, origin, chunk);
  }
  const int token = origin.token + lane_column(lane_index());
  const int channel = origin.channel + lane_channel(lane_index());
  const int first_row = kOperands.is_grouped ? origin.token_begin - token : 0;
  const int rows = channel < args.n ? origin.token_end - token : 0;
  auto* const first = reinterpret_cast<u8*>(output_at<kOperands>(args, token, channel));
  const u32 pitch = output_column(kOperands, args.n) * sizeof(u16);
  const Residual<kOperands> residual(args, token, channel);
  for_each_row<kChunks>(
      origin.token_end - origin.token, chunk, [&](int row, ChannelPair<float> pair) {
        store_pair<kOperands>(reinterpret_cast<u16*>(first + u64{pitch} * row),
                              finished_pair<kOperands>(pair.even, pair.odd, residual.of_row(row)),
                              row >= first_row && row < rows, channel + 1 < args.n);
      });
}

// This stores the partial result of split-K's part blockIdx.y, for add_parts().
template <int kChunks, class GetChunk>
NEEDLEFISH_DEVICE void store_part(const LinearArguments& args, OutputOrigin origin,
                                  GetChunk chunk) {
  const int token = origin.token + lane_column(lane_index());
  const int channel = origin.channel + lane_channel(lane_index());
  if (channel >= args.n) return;
  using Accumulator = ChannelPair<decltype(chunk(0).x)>;
  const int pitch = ceil_div(args.n, 2);
  Accumulator* const first = static_cast<Accumulator*>(args.partial_results) +
                             (blockIdx.y * args.m + token) * pitch + channel / 2;
  const int rows = origin.token_end - token;
  for_each_row<kChunks>(rows, chunk, [&](int row, Accumulator pair) {
    if (row < rows) first[row * pitch] = pair;
  });
}

}  // namespace needlefish::kernels
