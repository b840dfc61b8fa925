// The epilogue's parameters turn accumulators into values: they are the scales, bias and zero
// points of channels and tokens. In a chunk, x and y are two tokens of a lane's even channel, and z
// and w are those of its odd one.
#pragma once

#include "kernels/sources/source.cuh"
#include "layout/arguments.h"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

// A lane has two tokens in each chunk, with these parameters.
struct TokenPair {
  float2 scales{1, 1};
  int2 zero_points{};
};

// The parameters of a tile's tokens wait in this table in shared memory while the main loop runs.
template <Operands kOperands, Tiling kTiling>
class TokenTable {
  static constexpr int kOffset = plan_shared(kTiling, kOperands).token_tables;
  static constexpr int kBytes = token_table_bytes(kTiling, kOperands);
  static constexpr bool kHasZeroPoints =
      kOperands.token_parameters == TokenParameters::kScaleAndZeroPoint;

 public:
  static constexpr bool kIsEmpty = kBytes == 0;

  NEEDLEFISH_DEVICE explicit TokenTable(int index = 0)
      : scales_(shared_base() + kOffset + index * kBytes) {}

  // Before the table is read, each of the kThreads calls finish_fetch(), and they meet at a
  // barrier.
  template <int kThreads>
  NEEDLEFISH_DEVICE void fetch(const LinearArguments& args, int first_token, int thread) const {
    if constexpr (!kIsEmpty) {
#pragma unroll
      for (int first = 0; first < kTiling.tokens; first += kThreads) {
        const int i = first + thread;
        if (i >= min(kTiling.tokens, args.m - first_token)) break;
        copy_word_async(scales_ + i * 4, args.x_scales + first_token + i);
        if constexpr (kHasZeroPoints) {
          copy_word_async(scales_ + kBytes / 2 + i * 4, args.x_zero_points + first_token + i);
        }
      }
    }
  }

  NEEDLEFISH_DEVICE static void finish_fetch() {
    if constexpr (!kIsEmpty) {
      commit_copies();
      wait_for_copies<0>();
    }
  }

  NEEDLEFISH_DEVICE TokenPair of_chunk(int chunk) const {
    const SharedAddress place = scales_ + (chunk * kChunkTokens + lane_column(lane_index())) * 4;
    TokenPair pair;
    if constexpr (!kIsEmpty) pair.scales = load_shared<float2>(place);
    if constexpr (kHasZeroPoints) pair.zero_points = load_shared<int2>(place + kBytes / 2);
    return pair;
  }

 private:
  SharedAddress scales_;
};

// These are the parameters of two adjacent channels. Call load() before the main loop, which hides
// its latency, and arrive() after it.
template <Operands kOperands, Scaling kScaling>
class ChannelParameters {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kByStrip = kScaling == Scaling::kByStrip;
  static constexpr bool kFolds = can_fold(kFormat) && (kByStrip || kScaling == Scaling::kInWeights);
  static constexpr bool kHasWeightSums =
      kOperands.token_parameters == TokenParameters::kScaleAndZeroPoint;

 public:
  NEEDLEFISH_DEVICE void load(const LinearArguments& args, int channel, int expert = 0) {
    scales_ = Source<kOperands>::load_channel_scales(args, channel, expert);
    if constexpr (kFolds || kHasWeightSums) {
      extras_ = *reinterpret_cast<const uint2*>(args.experts.array(args.channel_extras, expert) +
                                                channel);
    }
    if constexpr (kByStrip) traits_ = traits_of_strip(args, channel / kStripChannels, expert);
    const i64 first = static_cast<i64>(expert) * args.n + channel;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (args.bias != nullptr && channel + i < args.n) bias_[i] = args.bias[first + i];
    }
  }

  // A main loop with no spare registers calls this first, and load() at its end, which then hits
  // L1. A decoder that folds has already read the other parameters.
  NEEDLEFISH_DEVICE static void prefetch(const LinearArguments& args, int channel, int expert) {
    prefetch_line(args.experts.array(static_cast<const float*>(args.channel_scales), expert) +
                  channel);
    if (args.bias != nullptr && channel < args.n) {
      prefetch_line(args.bias + static_cast<i64>(expert) * args.n + channel);
    }
  }

  NEEDLEFISH_DEVICE void arrive() {
    // Without this, the compiler moves their first use up to the loads, and stalls there.
    asm volatile("" : "+f"(scales_.x), "+f"(scales_.y), "+r"(bias_[0]), "+r"(bias_[1]));
    scales_ = Source<kOperands>::channel_scales(scales_);
    if constexpr (kByStrip) {
      asm volatile("" : "+r"(traits_));
      const bool folds = (traits_ & kFoldsClosely) != 0;
      scales_ = folds ? scales_in_units<Scaling::kInWeights>()
                      : scales_in_units<Scaling::kOnAccumulators>();
    } else {
      scales_ = scales_in_units<kScaling>();
    }
  }

  // After arrive(), these two hand the parameters to another thread, through kChannelPairBytes of
  // shared memory.
  NEEDLEFISH_DEVICE void write(SharedAddress place) const {
    store_shared(place, scales_);
    store_shared(place + 8, uint2{bias_[0], bias_[1]});
    if constexpr (kHasWeightSums) store_shared(place + 16, extras_);
  }

  NEEDLEFISH_DEVICE void read(SharedAddress place) {
    scales_ = load_shared<float2>(place);
    const auto bias = load_shared<uint2>(place + 8);
    bias_[0] = bias.x;
    bias_[1] = bias.y;
    if constexpr (kHasWeightSums) extras_ = load_shared<uint2>(place + 16);
  }

  template <class Accumulator>
  NEEDLEFISH_DEVICE float apply(Accumulator sum, int channel, float token_scale,
                                int zero_point) const {
    const float scale = channel == 0 ? scales_.x : scales_.y;
    const float bias = Pair<kOperands.y>{bias_[channel]}.get(0);
    // The arithmetic is unsigned, since only the difference is sure to fit.
    if constexpr (kHasWeightSums) {
      sum -= zero_point * (channel == 0 ? extras_.x : extras_.y);
      token_scale = checked_scale(token_scale, zero_point);
    }
    constexpr TokenParameters kParameters = kOperands.token_parameters;
    if constexpr (kParameters == TokenParameters::kNone ||
                  kParameters == TokenParameters::kScaleForEachRecord) {
      return fmaf(sum, scale, bias);
    }
    return Source<kOperands>::scale_and_add(sum, scale, token_scale, bias);
  }

  NEEDLEFISH_DEVICE Chunk apply(const AccumulatorChunk<kOperands, kScaling>& accumulators,
                                TokenPair tokens) const {
    const auto [scales, zero_points] = tokens;
    return {apply(accumulators.x, 0, scales.x, zero_points.x),
            apply(accumulators.y, 0, scales.y, zero_points.y),
            apply(accumulators.z, 1, scales.x, zero_points.x),
            apply(accumulators.w, 1, scales.y, zero_points.y)};
  }

 private:
  // The result takes the accumulators of that road to the channels' values.
  template <Scaling kRoad>
  NEEDLEFISH_DEVICE float2 scales_in_units() {
    using Weights = Decoder<kOperands, kRoad>;
    const float2 scales{scales_.x * Weights::unit(0), scales_.y * Weights::unit(1)};
    if constexpr (!kFolds || kRoad != Scaling::kInWeights) return scales;
    asm volatile("" : "+r"(extras_.x), "+r"(extras_.y));
    return {scales.x * __uint_as_float(extras_.x), scales.y * __uint_as_float(extras_.y)};
  }

  float2 scales_{};
  u32 bias_[2] = {};
  uint2 extras_{};
  u32 traits_ = 0;
};

}  // namespace needlefish::kernels
