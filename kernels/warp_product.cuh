// One record times rows of x, by one warp with mma.sync.
#pragma once

#include "kernels/decoder.cuh"
#include "kernels/ptx/mma.cuh"

namespace needlefish::kernels {

// `x_rows` is the first of the warp's padded rows, and `place` is in the first of kSlabs slabs.
template <Operands kOperands, Tiling kTiling, int kSlabs, int kChunks>
NEEDLEFISH_DEVICE void multiply_record(Chunk (&sums)[kSlabs][kChunks], const RecordPlace& place,
                                       SharedAddress x_rows) {
  using Weights = Decoder<kOperands, kTiling>;
  // ldmatrix takes four 8 x 8 matrices: a step of two chunks or, if there is one, two of its steps.
  // With fewer than 8 tokens, the spare columns repeat them and are never stored.
  static_assert(kChunks == 1 || kChunks % 2 == 0);
  const int lane = lane_index();
  const SharedAddress lane_row =
      x_rows + (kChunks == 1
                    ? lane % smaller(kTiling.tokens, kChunkTokens) * kPaddedRowBytes + lane / 8 * 16
                    : (lane / 16 * kChunkTokens + lane % 8) * kPaddedRowBytes + lane / 8 % 2 * 16);
  Weights weights[kSlabs];
  Chunk slots[kSlabs][kChunks];
  Words<16> x;
#pragma unroll
  for (int step = 0; step < kRecordSteps; ++step) {
    // Loads cannot be moved above this. Left alone, ptxas hoists so many that it spills.
    if (kSlabs * kChunks > 16 && step > 0 && step % 2 == 0) __syncwarp();
    Fragment a[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) weights[slab].load(place, step, slab);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) a[slab] = weights[slab].decode(step);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int half = (kChunks == 1 ? step : chunk) % 2;
      if (half == 0) {
        x = load_matrices(lane_row + chunk * kChunkTokens * kPaddedRowBytes +
                          step * kStepInputs * 2);
      }
      const u32* const b = x.word + 2 * half;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Chunk& total = sums[slab][chunk];
        if constexpr (Weights::kScalesSums) {
          Chunk& slot = slots[slab][chunk];
          if (step % Weights::kSlotSteps == 0) slot = {};
          mma<kOperands.x>(slot, a[slab], b[0], b[1]);
          if ((step + 1) % Weights::kSlotSteps == 0) weights[slab].add_scaled(total, slot);
        } else {
          mma<kOperands.x>(total, a[slab], b[0], b[1]);
        }
      }
    }
  }
}

}  // namespace needlefish::kernels
