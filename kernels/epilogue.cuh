// From sums to output: channel scales, bias, activation, rounding and stores.
// In a Chunk, x and y are two tokens of a lane's even channel, z and w those of its odd one.
#pragma once

#include "kernels/decoder.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// The scale and bias of a lane's two channels. Load them before the main loop, which hides the
// wait.
template <Operands kOperands, Tiling kTiling>
class ChannelTerms {
 public:
  // Where K is split, one part alone adds the bias.
  NEEDLEFISH_DEVICE void load(const LinearArguments& args, int channel, bool adds_bias) {
    scales_ = *reinterpret_cast<const float2*>(args.channel_scales + channel);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (adds_bias && args.bias != nullptr && channel + i < args.n) {
        bias_[i] = args.bias[channel + i];
      }
    }
  }

  template <int kChunks>
  NEEDLEFISH_DEVICE void apply(Chunk (&chunks)[kChunks]) {
    // Or the compiler moves their first use up to the loads, and waits for them there.
    asm volatile("" : "+f"(scales_.x), "+f"(scales_.y), "+r"(bias_[0]), "+r"(bias_[1]));
    const float even = scales_.x * Decoder<kOperands, kTiling>::unit(0);
    const float odd = scales_.y * Decoder<kOperands, kTiling>::unit(1);
    const float even_bias = Pair<kOperands.x>{bias_[0]}.get(0);
    const float odd_bias = Pair<kOperands.x>{bias_[1]}.get(0);
#pragma unroll
    for (Chunk& sums : chunks) {
      sums = {fmaf(sums.x, even, even_bias), fmaf(sums.y, even, even_bias),
              fmaf(sums.z, odd, odd_bias), fmaf(sums.w, odd, odd_bias)};
    }
  }

 private:
  float2 scales_{};
  u32 bias_[2] = {};
};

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
  return Pair<kOperands.x>::round(activate<kActivation>(even), activate<kActivation>(odd)).bits;
}

// A lane's two channels of the chunk's first or second token.
NEEDLEFISH_DEVICE float2 token_of(Chunk chunk, int token) {
  return token == 0 ? float2{chunk.x, chunk.z} : float2{chunk.y, chunk.w};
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

// Stores a warp's chunks straight from registers: 32 contiguous bytes of y for each token.
// `token` and `channel` are the first chunk's corner; tokens from `token_end` on are dropped.
template <Operands kOperands, Tiling kTiling, int kChunks>
NEEDLEFISH_DEVICE void store_chunks(const LinearArguments& args, const Chunk (&chunks)[kChunks],
                                    int token, int token_end, int channel) {
  token += lane_column(lane_index());
  channel += lane_channel(lane_index());
  if (channel >= args.n) return;
  const auto for_each_row = [&, rows = token_end - token](auto store) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int row = i / 2 * kChunkTokens + i % 2;
      if (row < rows) store(row, token_of(chunks[i / 2], i % 2));
    }
  };
  if (kTiling.loop == MainLoop::kMma && args.parts > 1) {
    const int pitch = round_up(args.n, 2);
    float* const corner = args.part_sums + (blockIdx.y * args.m + token) * pitch + channel;
    for_each_row(
        [&](int row, float2 sums) { *reinterpret_cast<float2*>(corner + row * pitch) = sums; });
  } else {
    u16* const corner = args.y + static_cast<i64>(token) * args.n + channel;
    for_each_row([&](int row, float2 sums) {
      store_pair<kOperands>(corner + static_cast<i64>(row) * args.n,
                            finished_pair<kOperands>(sums.x, sums.y), channel + 1 < args.n);
    });
  }
}

}  // namespace needlefish::kernels
