// Sends a warpgroup's output through shared memory, so that TMA writes it while the
// next tile is being multiplied.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StagedOutput {
 public:
  static constexpr int kRowBytes = staged_row_bytes(kOperands);

  NEEDLEFISH_DEVICE StagedOutput(int warpgroup, int warp)
      : box_(shared_base() + kOffset + warpgroup * kTiling.staged_tokens * kSwizzledRowBytes),
        warpgroup_(warpgroup),
        warp_(warp) {}

  // This stores one strip's box, which starts at that token and channel. It calls `fill(box)`
  // between two barriers of the warpgroup.
  template <class Fill>
  NEEDLEFISH_DEVICE void store(const TensorMap& map, int token, int channel, Fill fill) const {
    finish();
    sync_warpgroup(warpgroup_);
    fill(box_);
    fence_for_tma();
    sync_warpgroup(warpgroup_);
    if (warp_ == 0 && elect_one()) store_box(map, token, output_column(kOperands, channel), box_);
  }

  // The result is an output's byte offset. The token and the channel count from the box's origin.
  NEEDLEFISH_DEVICE static u32 offset_of(int token, int channel) {
    return swizzled_offset<kRowBytes>(token, 2 * output_column(kOperands, channel));
  }

  // TMA must have read the box before it is filled again, and before the block ends.
  NEEDLEFISH_DEVICE void finish() const {
    if (warp_ == 0) wait_for_box_reads();
  }

 private:
  static constexpr int kOffset = plan_shared(kTiling, kOperands).output;

  SharedAddress box_;
  int warpgroup_;
  int warp_;  // This is the warp's index within its warpgroup.
};

// In the swapped consumer, each warp has whole rows of a strip. It therefore stores boxes of its
// own, and waits for no other warp.
template <Operands kOperands, Tiling kTiling>
class WarpStagedOutput {
 public:
  NEEDLEFISH_DEVICE explicit WarpStagedOutput(int warp)
      : boxes_(shared_base() + kOffset + warp * kBoxes * kBoxBytes) {}

  NEEDLEFISH_DEVICE SharedAddress first_box() const { return boxes_; }

  // This stores the tile's strip of that number, which starts at that token and channel.
  // `fill(box)` writes its values.
  template <class Fill>
  NEEDLEFISH_DEVICE void store(const TensorMap& map, int strip, int token, int channel,
                               Fill fill) const {
    const SharedAddress box = boxes_ + strip % kBoxes * kBoxBytes;
    if (strip == 0) {
      wait_for_box_reads();
    } else if (strip >= kBoxes) {
      wait_for_box_reads<kBoxes - 1>();
    }
    __syncwarp();
    fill(box);
    fence_for_tma();
    __syncwarp();
    if (elect_one()) store_box(map, token, output_column(kOperands, channel), box);
  }

 private:
  static constexpr int kOffset = plan_shared(kTiling, kOperands).output;
  static constexpr int kBoxes = larger(kTiling.staged_tokens / kWarpgroupRows, 1);
  static constexpr int kBoxBytes = staged_box_tokens(kTiling) * kSwizzledRowBytes;

  SharedAddress boxes_;
};

}  // namespace needlefish::kernels
