// The loop over K of a wgmma consumer whose A is sparse, needs no decoding, and has no group
// scales.
#pragma once

#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

// These locate one record of both operands.
struct SparseRecord {
  MatrixDescriptor a;
  MatrixDescriptor b;
  Words<kLaneMetadataBytes> metadata;
};

// kAStep and kBStep are the bytes from the first half of each operand's record to its second.
template <Operands kOperands, Tiling kTiling, int kAStep, int kBStep>
class SparseProduct {
  static constexpr bool kPromotes = scaling_of(kTiling, kOperands) == Scaling::kOnAccumulators;

  using Ring = StageRing<kOperands, kTiling>;

 public:
  // This adds `stages` stages to the first kChunks accumulators. `locate(ring)` reads a stage that
  // is full.
  template <int kChunks, class Accumulator, int kAllChunks, class Locate>
  NEEDLEFISH_DEVICE static void multiply(Accumulator (&accumulators)[kAllChunks], Ring& ring,
                                         int stages, Locate locate) {
    if constexpr (!kPromotes) pin(accumulators);
    if constexpr (takes_stage_pairs(kTiling, kOperands)) {
#pragma unroll 1
      for (; stages >= 2; stages -= 2) add<2, kChunks>(accumulators, ring, locate);
    }
#pragma unroll 1
    for (; stages > 0; --stages) add<1, kChunks>(accumulators, ring, locate);
  }

 private:
  template <int kStages, int kChunks, class Accumulator, int kAllChunks, class Locate>
  NEEDLEFISH_DEVICE static void add(Accumulator (&accumulators)[kAllChunks], Ring& ring,
                                    Locate locate) {
    if constexpr (kPromotes) {
      Chunk products[kChunks];
      take<kStages>(products, ring, locate);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) accumulators[i] = accumulators[i] + products[i];
    } else {
      take<kStages>(accumulators, ring, locate);
    }
  }

  template <int kStages, int kChunks, class Locate>
  NEEDLEFISH_DEVICE static void take(Products<kOperands> (&products)[kChunks], Ring& ring,
                                     Locate locate) {
    SparseRecord records[kStages];
    Barrier empty[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i, ring.advance()) {
      ring.wait_until_full();
      records[i] = locate(ring);
      empty[i] = ring.empty();
    }
    ring.turns.wait();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2 * kStages; ++step) {
      const auto& [a, b, metadata] = records[step / 2];
      wgmma<kOperands.x>(products, a + step % 2 * kAStep, Metadata{metadata.word[step % 2], 0},
                         b + step % 2 * kBStep, /*accumulates=*/!kPromotes || step > 0);
    }
    wgmma_commit();
    ring.turns.pass();
    wgmma_wait<0>();
    pin(products);
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      hold_until_here(records[i].metadata, ring.base());
      Ring::release(empty[i]);
    }
  }
};

}  // namespace needlefish::kernels
