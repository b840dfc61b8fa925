// A position in the ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "kernels/loops/wgmma/turns.cuh"
#include "kernels/ptx/sync.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StageRing {
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kXBytes = x_slice_bytes(kTiling, kOperands);
  static constexpr int kXTailsBytes = x_tails_slice_bytes(kTiling, kOperands);
  static constexpr int kWeightBytes = weight_slice_bytes(kTiling, kOperands.format);
  static constexpr int kXTailsOffset = plan_shared(kTiling, kOperands).x_tails;
  static constexpr int kWeightsOffset = plan_shared(kTiling, kOperands).weights;
  static constexpr int kExpertTilesOffset = plan_shared(kTiling, kOperands).expert_tiles;
  static constexpr int kBarriersOffset = plan_shared(kTiling, kOperands).barriers + 8;

 public:
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static constexpr int kTailBytes = tail_bytes(kOperands.format);
  static constexpr int kCodesBytes = kRecordBytes - kTailBytes;
  static constexpr int kBoxRowBytes = smaller(x_row_bytes(kTiling, kOperands), kSwizzledRowBytes);
  static constexpr int kBoxBytes = kTiling.tokens * kBoxRowBytes;
  static_assert(kBoxBytes % 1024 == 0, "the swizzle repeats every 8 rows");
  static_assert(kRecordBytes % 16 == 0, "bulk copies move multiples of 16 bytes");

  NEEDLEFISH_DEVICE explicit StageRing(SharedAddress base, int stage = 0)
      : base_(base), stage_(stage) {}

  NEEDLEFISH_DEVICE SharedAddress base() const { return base_; }

  // A stage holds x as [slice][box], and the records as [strip][slice].
  NEEDLEFISH_DEVICE SharedAddress x_box(int slice, int box) const {
    return base_ + (stage_ * kSlices + slice) * kXBytes + box * kBoxBytes;
  }

  NEEDLEFISH_DEVICE SharedAddress record(int strip, int slice) const {
    return base_ + kWeightsOffset + stage_ * kSlices * kWeightBytes +
           (strip * kSlices + slice) * kRecordBytes;
  }

  // If the tiling swaps, records are taken apart, so that the codes of all strips form one B
  // operand.
  NEEDLEFISH_DEVICE SharedAddress codes(int strip) const {
    return record(0, 0) + strip * kCodesBytes;
  }

  NEEDLEFISH_DEVICE SharedAddress tail(int strip) const {
    return codes(kTiling.width) + strip * kTailBytes;
  }

  NEEDLEFISH_DEVICE SharedAddress x_tails(int slice) const {
    return base_ + kXTailsOffset + (stage_ * kSlices + slice) * kXTailsBytes;
  }

  // A stage that begins a tile of experts describes the tile here.
  NEEDLEFISH_DEVICE SharedAddress expert_tile() const {
    return base_ + kExpertTilesOffset + stage_ * kExpertTileBytes;
  }

  NEEDLEFISH_DEVICE Barrier full() const { return {base_ + kBarriersOffset + stage_ * 16}; }
  NEEDLEFISH_DEVICE Barrier empty() const { return {full().address + 8}; }

  // The empty barrier counts this many arrivals from that many warps in each block of the
  // multicast.
  static constexpr int arrivals(int warps) { return warps * kLanes * kTiling.multicast; }

  NEEDLEFISH_DEVICE static void init_full(SharedAddress base) {
#pragma unroll
    for (int stage = 0; stage < kTiling.stages; ++stage) StageRing(base, stage).full().init(1);
  }

  NEEDLEFISH_DEVICE static void init_empty(SharedAddress base, int warps) {
#pragma unroll
    for (int stage = 0; stage < kTiling.stages; ++stage)
      StageRing(base, stage).empty().init(arrivals(warps));
  }

  // Each lane arrives for its own loads, in each block that writes to the stage. That is as quick
  // as one arrival for the warp, and racecheck can follow it.
  NEEDLEFISH_DEVICE static void release(Barrier empty) {
    if constexpr (kTiling.multicast == 1) {
      empty.arrive();
    } else {
#pragma unroll
      for (int rank = 0; rank < kTiling.multicast; ++rank) empty.arrive_in_block(rank);
    }
  }

  NEEDLEFISH_DEVICE void wait_until_full() const { full().wait(parity_); }
  NEEDLEFISH_DEVICE void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  // A consumer that has no part in a tile still releases the tile's stages.
  NEEDLEFISH_DEVICE void pass_over(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, advance()) {
      wait_until_full();
      release(empty());
    }
  }

  NEEDLEFISH_DEVICE void advance() {
    if (++stage_ == kTiling.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  Turns<takes_turns(kTiling, kOperands)> turns;

 private:
  SharedAddress base_;
  int stage_;
  u32 parity_ = 0;
};

}  // namespace needlefish::kernels
