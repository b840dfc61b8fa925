// One record times rows of x, by one warp with mma.sync.
#pragma once

#include "kernels/decoder.cuh"
#include "kernels/ptx/mma.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

// A warp's sums, for kSlabs slabs of one strip by kChunks chunks of tokens.
template <Operands kOperands, Tiling kTiling, int kSlabs, int kChunks>
class WarpProduct {
  static constexpr Scaling kScaling = scaling_of(kTiling, kOperands);
  static constexpr bool kScalesSums = kScaling == Scaling::kOnSums;
  static constexpr int kSteps = record_steps(kOperands.format);
  static constexpr bool kIsSparse = kOperands.format.is_sparse;
  static constexpr int kSlotSteps = kSteps / (kScalesSums ? kOperands.format.slots : 1);
  static constexpr int kRowBytes = padded_row_bytes(kOperands);

 public:
  // `channel` is the first slab's first.
  NEEDLEFISH_DEVICE void start(const LinearArguments& args, int channel, int expert = 0) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weights_[slab].start(args, channel + slab * kSlabChannels + lane_channel(lane_index()),
                           expert);
    }
  }

  // `place` is in the first slab. `x_rows` and `x_scales` are at the warp's first token.
  NEEDLEFISH_DEVICE void add_record(const RecordPlace<kOperands.format>& place,
                                    SharedAddress x_rows, SharedAddress x_scales) {
    // ldmatrix takes a sparse step of one chunk, a dense step of two, or two steps of the only one.
    // With fewer than 8 tokens, the spare columns repeat them and are never stored.
    static_assert(kChunks == 1 || kChunks % 2 == 0);
    const int lane = lane_index();
    const SharedAddress lane_row =
        x_rows + (kIsSparse || kChunks == 1
                      ? lane % smaller(kTiling.tokens, kChunkTokens) * kRowBytes + lane / 8 * 16
                      : (lane / 16 * kChunkTokens + lane % 8) * kRowBytes + lane / 8 % 2 * 16);
    Products<kOperands> slots[kSlabs][kChunks];
    RecordPatterns<kOperands.format> patterns[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) patterns[slab] = place.patterns(slab);
    Words<16> x;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Loads cannot be moved above this. Left alone, ptxas hoists so many that it spills.
      if (kSlabs * kChunks > 16 && step > 0 && step % ceil_div(kSteps, 4) == 0) __syncwarp();
      Fragment a[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) weights_[slab].load(place, step, slab);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) a[slab] = weights_[slab].decode(step);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int half = kIsSparse ? 0 : (kChunks == 1 ? step : chunk) % 2;
        if (half == 0) {
          x = load_matrices(lane_row + chunk * kChunkTokens * kRowBytes +
                            step * step_x_bytes(kOperands.format));
        }
        const auto multiply = [&](Products<kOperands>& d, int slab) {
          if constexpr (kIsSparse) {
            mma<kOperands.x>(d, a[slab], patterns[slab].of_step(step), x);
          } else {
            mma<kOperands.x>(d, a[slab], x.word[2 * half], x.word[2 * half + 1]);
          }
        };
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          if constexpr (kScalesSums) {
            if (step % kSlotSteps == 0) slots[slab][chunk] = {};
            multiply(slots[slab][chunk], slab);
            if ((step + 1) % kSlotSteps != 0) continue;
            add_product(sums[slab][chunk], slots[slab][chunk], weights_[slab].sum_scales(),
                        token_scales<kOperands>(x_scales, chunk));
          } else {
            multiply(sums[slab][chunk], slab);
          }
        }
      }
    }
  }

  Sums<kOperands, kScaling> sums[kSlabs][kChunks] = {};

 private:
  Decoder<kOperands, kScaling> weights_[kSlabs];
};

}  // namespace needlefish::kernels
