// Adds up the parts of a split K and stores the result.
//
// The tile's chunks are dealt out to the blocks of the cluster. Every warp pushes its part of each
// chunk into the owner's inbox, [owned chunk][part][lane], and the owner adds the parts in a fixed
// order. Nothing passes through global memory, and the bits repeat.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class SplitSum {
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kParts = k_splits(kTiling);
  static constexpr int kSlabChunks = ceil_div(kTiling.tokens, kChunkTokens);
  static constexpr int kBandSlabs = band_slabs(kTiling);
  static constexpr int kWarps = math_warps(kTiling);
  static constexpr int kInboxOffset = plan_shared(kTiling, kOperands.format).inbox;
  static constexpr int kBarrierOffset = plan_shared(kTiling, kOperands.format).barriers;
  static constexpr bool kReusesStages = plan_shared(kTiling, kOperands.format).inbox_reuses_stages;
  static constexpr int kNamedBarrier = 1;

 public:
  NEEDLEFISH_DEVICE static int rank() { return blockIdx.x % kCluster; }

  // One thread calls this, then fence_barrier_init().
  NEEDLEFISH_DEVICE static void init_barrier(const Tile& tile) {
    if constexpr (kCluster > 1) {
      delivered().init(1);
      delivered().arrive_expecting(owned_chunks(tile) * kParts * kChunkBytes);
    }
  }

  // Every warp of the block calls these two: the first after init_barrier() and before its main
  // loop, the second after its main loop. Between them, all inboxes become ready.
  NEEDLEFISH_DEVICE static void start() {
    if constexpr (kCluster > 1 && !kReusesStages) cluster_arrive();
  }

  NEEDLEFISH_DEVICE static void wait_for_inboxes(bool is_math_warp = true) {
    if constexpr (kCluster > 1) {
      if constexpr (kReusesStages) cluster_arrive();
      cluster_wait();
    } else if constexpr (kReusesStages) {
      if (is_math_warp) sync_named(kNamedBarrier, kWarps * kLanes);
    }
  }

  // `slab` and `first_chunk` count from the tile's corner.
  template <int kChunks>
  NEEDLEFISH_DEVICE static void send(const Chunk (&chunks)[kChunks], int slab, int slice,
                                     int first_chunk = 0) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const u32 chunk = slab * kSlabChunks + first_chunk + i;
      const SharedAddress place = inbox(chunk / kCluster, rank() * kTiling.slices + slice);
      if constexpr (kCluster > 1) {
        send_to_block(chunk % kCluster, place, chunks[i], delivered());
      } else {
        store_shared(place, chunks[i]);
      }
    }
  }

  // Every math warp calls this, after its sends.
  NEEDLEFISH_DEVICE static void add_and_store(const LinearArguments& args, const Tile& tile,
                                              int warp) {
    const int first_token = tile.token_tile * kTiling.tokens;
    const int token_end = first_token + min(kTiling.tokens, args.m - first_token);
    if constexpr (kCluster > 1) {
      delivered().wait_for_cluster(0);
    } else {
      sync_named(kNamedBarrier, kWarps * kLanes);
    }
#pragma unroll 1
    for (int owned = warp; owned < owned_chunks(tile); owned += kWarps) {
      Chunk total = load_shared_floats(inbox(owned, 0));
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        const Chunk next = load_shared_floats(inbox(owned, part));
        total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
      }
      const u32 chunk = owned * kCluster + rank();
      const int slab = tile.first_band * kBandSlabs + chunk / kSlabChunks;
      store_chunks<kOperands, kTiling, 1>(args, {total},
                                          first_token + chunk % kSlabChunks * kChunkTokens,
                                          token_end, slab * kSlabChannels);
    }
  }

 private:
  NEEDLEFISH_DEVICE static Barrier delivered() { return {shared_base() + kBarrierOffset}; }

  NEEDLEFISH_DEVICE static int owned_chunks(const Tile& tile) {
    return ceil_div<u32>(tile.width * kBandSlabs * kSlabChunks - rank(), kCluster);
  }

  NEEDLEFISH_DEVICE static SharedAddress inbox(int owned, int part) {
    return shared_base() + kInboxOffset + (owned * kParts + part) * kChunkBytes + lane_index() * 16;
  }
};

}  // namespace needlefish::kernels
