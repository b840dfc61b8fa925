// A position in the ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "kernels/ptx/sync.cuh"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StageRing {
  static constexpr int kXStageBytes = x_stage_bytes(kTiling);
  static constexpr int kWeightStageBytes = weight_stage_bytes(kTiling, kOperands.format);
  static constexpr int kWeightsOffset = plan_shared(kTiling, kOperands.format).weights;
  static constexpr int kBarriersOffset = plan_shared(kTiling, kOperands.format).barriers + 8;

 public:
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static constexpr int kBoxBytes = kTiling.tokens * kSwizzledRowBytes;
  static_assert(kBoxBytes % 1024 == 0, "the swizzle repeats every 8 rows");
  static_assert(kRecordBytes % 16 == 0, "bulk copies move multiples of 16 bytes");

  NEEDLEFISH_DEVICE explicit StageRing(SharedAddress base, int stage = 0)
      : base_(base), stage_(stage) {}

  // [slice][half] boxes of x, and [strip][slice] records.
  NEEDLEFISH_DEVICE SharedAddress x_box(int slice, int half) const {
    return base_ + stage_ * kXStageBytes + (slice * 2 + half) * kBoxBytes;
  }

  NEEDLEFISH_DEVICE SharedAddress record(int strip, int slice) const {
    return base_ + kWeightsOffset + stage_ * kWeightStageBytes +
           (strip * kTiling.slices + slice) * kRecordBytes;
  }

  NEEDLEFISH_DEVICE Barrier full() const { return {base_ + kBarriersOffset + stage_ * 16}; }
  NEEDLEFISH_DEVICE Barrier empty() const { return {full().address + 8}; }

  NEEDLEFISH_DEVICE void wait_until_full() const { full().wait(parity_); }
  NEEDLEFISH_DEVICE void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  NEEDLEFISH_DEVICE void advance() {
    if (++stage_ == kTiling.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  SharedAddress base_;
  int stage_;
  u32 parity_ = 0;
};

}  // namespace needlefish::kernels
