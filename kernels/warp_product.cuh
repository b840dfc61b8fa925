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
  // With fewer than 8 tokens, the spare columns repeat them and are never stored.
  constexpr int kRows = smaller(kTiling.tokens, kChunkTokens);
  const SharedAddress lane_row =
      x_rows + lane_index() / 8 * 16 + lane_index() % kRows * kPaddedRowBytes;
  Weights weights[kSlabs];
  Words<16> x[kChunks];  // Two steps.
  Chunk slots[kSlabs][kChunks];
#pragma unroll
  for (int step = 0; step < kRecordSteps; ++step) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) weights[slab].load(place, step, slab);
#pragma unroll
    for (int chunk = 0; chunk < kChunks && step % 2 == 0; ++chunk) {
      x[chunk] =
          load_matrices(lane_row + chunk * kChunkTokens * kPaddedRowBytes + step * kStepInputs * 2);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Fragment a = weights[slab].decode(step);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const u32* const b = x[chunk].word + step % 2 * 2;
        Chunk& total = sums[slab][chunk];
        if constexpr (Weights::kScalesSums) {
          Chunk& slot = slots[slab][chunk];
          if (step % Weights::kSlotSteps == 0) slot = {};
          mma<kOperands.x>(slot, a, b[0], b[1]);
          if ((step + 1) % Weights::kSlotSteps == 0) weights[slab].add_scaled(total, slot);
        } else {
          mma<kOperands.x>(total, a, b[0], b[1]);
        }
      }
    }
  }
}

}  // namespace needlefish::kernels
