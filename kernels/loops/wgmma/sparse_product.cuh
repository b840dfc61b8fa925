// The inner loop of a wgmma consumer whose A is a sparse tile with no scales of its own.
#pragma once

#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

// One record of both operands.
struct SparseRecord {
  MatrixDescriptor a;
  MatrixDescriptor b;
  Words<kLanePatternBytes> patterns;
};

// The steps are the bytes from the first half of each operand's record to its second.
template <Operands kOperands, Tiling kTiling, int kAStep, int kBStep>
class SparseTiles {
  static constexpr bool kPromotes = scaling_of(kTiling, kOperands) == Scaling::kOnSums;

  using Ring = StageRing<kOperands, kTiling>;

 public:
  // Adds `stages` stages to the first kChunks sums. `locate(ring)` reads a stage that is full.
  template <int kChunks, class Sum, int kAllChunks, class Locate>
  NEEDLEFISH_DEVICE static void multiply(Sum (&sums)[kAllChunks], Ring& ring, int stages,
                                         Locate locate) {
    if constexpr (!kPromotes) pin(sums);
    if constexpr (takes_stage_pairs(kTiling, kOperands)) {
#pragma unroll 1
      for (; stages >= 2; stages -= 2) add<2, kChunks>(sums, ring, locate);
    }
#pragma unroll 1
    for (; stages > 0; --stages) add<1, kChunks>(sums, ring, locate);
  }

 private:
  template <int kStages, int kChunks, class Sum, int kAllChunks, class Locate>
  NEEDLEFISH_DEVICE static void add(Sum (&sums)[kAllChunks], Ring& ring, Locate locate) {
    if constexpr (kPromotes) {
      Chunk products[kChunks];
      take<kStages>(products, ring, locate);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) sums[i] = sums[i] + products[i];
    } else {
      take<kStages>(sums, ring, locate);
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
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2 * kStages; ++step) {
      const auto& [a, b, patterns] = records[step / 2];
      wgmma<kOperands.x>(products, a + step % 2 * kAStep, Patterns{patterns.word[step % 2], 0},
                         b + step % 2 * kBStep, /*accumulates=*/!kPromotes || step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      hold_until_here(records[i].patterns, ring.base());
      Ring::release(empty[i]);
    }
  }
};

}  // namespace needlefish::kernels
