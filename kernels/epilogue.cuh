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
template <Operands kOperands>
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
    const float even = scales_.x * Decoder<kOperands>::unit(0);
    const float odd = scales_.y * Decoder<kOperands>::unit(1);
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

// A lane's two channels of the chunk's first or second token, as y stores them.
template <Operands kOperands>
NEEDLEFISH_DEVICE u32 output_pair(Chunk chunk, int token) {
  return Pair<kOperands.x>::round(activate<kOperands.activation>(token == 0 ? chunk.x : chunk.y),
                                  activate<kOperands.activation>(token == 0 ? chunk.z : chunk.w))
      .bits;
}

// Stores a warp's chunks straight from registers: 32 contiguous bytes for each token.
// `token` and `channel` are the first chunk's corner; tokens from `token_end` on are dropped.
template <Operands kOperands, int kChunks>
NEEDLEFISH_DEVICE void store_chunks(const LinearArguments& args, const Chunk (&chunks)[kChunks],
                                    int token, int token_end, int channel) {
  token += lane_column(lane_index());
  channel += lane_channel(lane_index());
  if (channel >= args.n) return;
  u16* const corner = args.y + static_cast<i64>(token) * args.n + channel;
  const int rows = token_end - token;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    const int row = i / 2 * kChunkTokens + i % 2;
    const u32 pair = output_pair<kOperands>(chunks[i / 2], i % 2);
    u16* const output = corner + static_cast<i64>(row) * args.n;
    if constexpr (kOperands.y_alignment >= 4) {
      if (row < rows) *reinterpret_cast<u32*>(output) = pair;
    } else {
      if (row < rows) output[0] = pair;
      if (row < rows && channel + 1 < args.n) output[1] = pair >> 16;
    }
  }
}

}  // namespace needlefish::kernels
