// One record times rows of x, by one warp with mma.sync.
#pragma once

#include "kernels/decoder.cuh"
#include "kernels/ptx/mma.cuh"

namespace needlefish::kernels {

// `x_rows` is the first of kTokens padded rows, and `place` is in the first of kSlabs slabs.
template <Operands kOperands, int kTokens, int kSlabs, int kChunks>
NEEDLEFISH_DEVICE void multiply_record(Chunk (&sums)[kSlabs][kChunks], const RecordPlace& place,
                                       SharedAddress x_rows) {
  // With fewer than 8 tokens, the spare columns repeat them and are never stored.
  const SharedAddress lane_row = x_rows + lane_index() / 8 * 16 +
                                 lane_index() % smaller(kTokens, kChunkTokens) * kPaddedRowBytes;
  Decoder<kOperands> decoders[kSlabs];
  Words<16> x[kChunks];  // Two steps.
#pragma unroll
  for (int step = 0; step < kRecordSteps; ++step) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) decoders[slab].load(place, step, slab);
#pragma unroll
    for (int chunk = 0; chunk < kChunks && step % 2 == 0; ++chunk) {
      x[chunk] =
          load_matrices(lane_row + chunk * kChunkTokens * kPaddedRowBytes + step * kStepInputs * 2);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Fragment a = decoders[slab].decode(step);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const u32* const b = x[chunk].word + step % 2 * 2;
        mma<kOperands.x>(sums[slab][chunk], a, b[0], b[1]);
      }
    }
  }
}

}  // namespace needlefish::kernels
