// Two blocks that share a strip take its records in turn, and so each ends with part of its sums.
// Each sends half of its chunks to its partner, and finishes the half that it keeps.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/sync.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class SharedStrip {
  static constexpr int kChunks = kTiling.tokens / kChunkTokens;
  static constexpr int kBufferOffset = plan_shared(kTiling, kOperands).reduction_buffer;
  static constexpr int kBarrierOffset = plan_shared(kTiling, kOperands).barriers;

 public:
  static constexpr int kKeptChunks = kChunks / 2;

  // The first block of a pair takes the even records, and keeps the first half of the tokens.
  NEEDLEFISH_DEVICE static int rank() { return blockIdx.x % 2; }
  NEEDLEFISH_DEVICE static bool takes(int record) { return record % 2 == rank(); }
  NEEDLEFISH_DEVICE static int first_kept_token() { return rank() * kKeptChunks * kChunkTokens; }

  // One thread calls this, then fence_barrier_init(). Every thread then calls cluster_arrive().
  NEEDLEFISH_DEVICE static void init_barrier() { delivered().init(1); }

  // The strip's warpgroup calls this. The first kKeptChunks then hold the totals of its tokens.
  template <class Accumulator>
  NEEDLEFISH_DEVICE static void add_parts(Accumulator (&chunks)[kChunks], int slab) {
    static_assert(kChunks % 2 == 0);
    const SharedAddress buffer =
        shared_base() + kBufferOffset + slab * kKeptChunks * kChunkBytes + lane_index() * 16;
    if (slab == 0 && elect_one()) delivered().arrive_expecting(reduction_buffer_bytes(kTiling));
    __syncwarp();
    cluster_wait();
#pragma unroll
    for (int i = 0; i < kKeptChunks; ++i) {
      const Accumulator first = chunks[i];
      const Accumulator second = chunks[kKeptChunks + i];
      send_to_block(1 - rank(), buffer + i * kChunkBytes, rank() == 0 ? second : first,
                    delivered());
      chunks[i] = rank() == 0 ? first : second;
    }
    delivered().wait_for_cluster(0);
#pragma unroll
    for (int i = 0; i < kKeptChunks; ++i) {
      chunks[i] = chunks[i] + load_shared<Accumulator>(buffer + i * kChunkBytes);
    }
  }

 private:
  NEEDLEFISH_DEVICE static Barrier delivered() { return {shared_base() + kBarrierOffset}; }
};

}  // namespace needlefish::kernels
