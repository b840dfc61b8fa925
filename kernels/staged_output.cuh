// Sends a warpgroup's output through shared memory, so that the copy engine writes it while the
// next tile is being multiplied.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/ptx/tma.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StagedOutput {
  static constexpr int kBoxTokens = kTiling.staged_tokens;
  static constexpr int kBoxChunks = kBoxTokens / kChunkTokens;
  static constexpr int kFirstNamedBarrier = 1;

 public:
  NEEDLEFISH_DEVICE StagedOutput(int warpgroup, int slab)
      : box_(shared_base() + kOffset + warpgroup * kBoxTokens * kSwizzledRowBytes),
        barrier_(kFirstNamedBarrier + warpgroup),
        slab_(slab) {}

  // `token` and `channel` are the corner of the warpgroup's strip.
  template <int kChunks>
  NEEDLEFISH_DEVICE void store(const TensorMap& map, const Chunk (&chunks)[kChunks], int token,
                               int channel) const {
    static_assert(kChunks % kBoxChunks == 0);
    const int byte = (slab_ * kSlabChannels + lane_channel(lane_index())) * 2;
#pragma unroll
    for (int first = 0; first < kChunks; first += kBoxChunks) {
      finish();
      sync_named(barrier_, kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < 2 * kBoxChunks; ++i) {
        const auto [even, odd] = token_of(chunks[first + i / 2], i % 2);
        const int within_chunk = swizzled_offset(lane_column(lane_index()) + i % 2, byte);
        store_shared(box_ + i / 2 * kChunkTokens * kSwizzledRowBytes + within_chunk,
                     finished_pair<kOperands>(even, odd));
      }
      fence_for_copy_engine();
      sync_named(barrier_, kWarpgroupThreads);
      if (slab_ == 0 && elect_one()) store_box(map, token + first * kChunkTokens, channel, box_);
    }
  }

  // The box must have been read before it is filled again, or the block ends.
  NEEDLEFISH_DEVICE void finish() const {
    if (slab_ == 0) wait_for_box_reads();
  }

 private:
  static constexpr int kOffset = plan_shared(kTiling, kOperands.format).output;

  SharedAddress box_;
  int barrier_;
  int slab_;
};

}  // namespace needlefish::kernels
