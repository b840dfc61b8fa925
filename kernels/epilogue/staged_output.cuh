// Sends a warpgroup's output through shared memory, so that the copy engine writes it while the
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

  // Stores the box of one strip's channels that has this corner. `fill(box)` is called between two
  // barriers of the warpgroup.
  template <class Fill>
  NEEDLEFISH_DEVICE void store(const TensorMap& map, int token, int channel, Fill fill) const {
    finish();
    sync_warpgroup(warpgroup_);
    fill(box_);
    fence_for_copy_engine();
    sync_warpgroup(warpgroup_);
    if (warp_ == 0 && elect_one()) store_box(map, token, output_column(kOperands, channel), box_);
  }

  // Of a token and a channel, from the box's corner.
  NEEDLEFISH_DEVICE static u32 offset_of(int token, int channel) {
    return swizzled_offset<kRowBytes>(token, 2 * output_column(kOperands, channel));
  }

  // The box must have been read before it is filled again, or the block ends.
  NEEDLEFISH_DEVICE void finish() const {
    if (warp_ == 0) wait_for_box_reads();
  }

 private:
  static constexpr int kOffset = plan_shared(kTiling, kOperands).output;

  SharedAddress box_;
  int warpgroup_;
  int warp_;  // Within it.
};

// The same for the swapped consumer, whose warps each have whole rows of a strip. They therefore
// store boxes of their own, in turn, and wait for no other warp.
template <Operands kOperands, Tiling kTiling>
class WarpStagedOutput {
 public:
  NEEDLEFISH_DEVICE explicit WarpStagedOutput(int warp)
      : boxes_(shared_base() + kOffset + warp * kBoxes * kBoxBytes) {}

  NEEDLEFISH_DEVICE SharedAddress first_box() const { return boxes_; }

  // Stores the tile's strip of that number, which has this corner. `fill(box)` writes it.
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
    fence_for_copy_engine();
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
