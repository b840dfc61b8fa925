// The split-K reduction within a block or a cluster, which also stores the result.
//
// The tile's chunks are dealt out to the blocks of the cluster. Every warp pushes its partial
// result for each chunk into the owner's reduction buffer, [owned chunk][part][lane], and the owner
// adds the parts in a fixed order. Nothing passes through global memory, and the bits repeat.
// Scales and bias are applied only to the total, so that integer sums stay exact.
#pragma once

#include "kernels/epilogue/parameters.cuh"
#include "kernels/epilogue/store.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class SplitKReduction {
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kParts = k_splits(kTiling);
  static constexpr int kRemoteParts = kParts - kTiling.slices;
  static constexpr int kSlabChunks = ceil_div(kTiling.tokens, kChunkTokens);
  static constexpr int kBandSlabs = band_slabs(kTiling);
  static constexpr int kWarps = math_warps(kTiling);
  static constexpr int kMostOwned =
      ceil_div(most_bands(kTiling) * kBandSlabs * kSlabChunks, kCluster);
  // A warp finishes this many chunks side by side, to hide their latency.
  static constexpr int kTogether =
      kTiling.loop == MainLoop::kWgmma ? smaller(ceil_div(kMostOwned, kWarps), 4) : 1;
  static constexpr int kBufferOffset = plan_shared(kTiling, kOperands).reduction_buffer;
  static constexpr int kBarrierOffset = plan_shared(kTiling, kOperands).barriers;
  static constexpr bool kReusesStages = plan_shared(kTiling, kOperands).reduction_reuses_stages;
  static constexpr int kChannelTableOffset = plan_shared(kTiling, kOperands).channel_table;
  static constexpr int kNamedBarrier = 1;
  static constexpr Scaling kScaling = scaling_of(kTiling, kOperands);
  static_assert(channel_pairs(kTiling) <= kWarps * kLanes,
                "a thread loads the parameters of a pair");

  using Accumulator = AccumulatorChunk<kOperands, kScaling>;
  using Parameters = ChannelParameters<kOperands, kScaling>;
  using Tokens = TokenTable<kOperands, kTiling>;

 public:
  NEEDLEFISH_DEVICE static int rank() { return blockIdx.x % kCluster; }

  // One thread calls this, then fence_barrier_init().
  NEEDLEFISH_DEVICE static void init_barrier() {
    if constexpr (kCluster > 1) delivered().init(1);
  }

  // Every warp of the block calls these two: the first after init_barrier() and before its main
  // loop, the second after its main loop. Between them, all reduction buffers become ready.
  NEEDLEFISH_DEVICE static void start() {
    if constexpr (kCluster > 1 && !kReusesStages) cluster_arrive();
  }

  NEEDLEFISH_DEVICE static void wait_for_buffers(bool is_math_warp = true) {
    if constexpr (kCluster > 1) {
      if constexpr (kReusesStages) cluster_arrive();
      cluster_wait();
    } else if constexpr (kReusesStages) {
      if (is_math_warp) sync_named(kNamedBarrier, kWarps * kLanes);
    }
  }

  // Every math warp calls this, once the previous kernel has ended.
  NEEDLEFISH_DEVICE void load_parameters(const LinearArguments& args, const Tile& tile) {
    if (kCluster > 1 && threadIdx.x == 0)
      delivered().arrive_expecting(owned_chunks(tile) * kRemoteParts * kChunkBytes);
    if (has_pair(tile)) parameters_.load(args, first_channel(tile) + 2 * threadIdx.x);
    Tokens().template fetch<kWarps * kLanes>(args, first_token(tile), threadIdx.x);
    prefetch_residual<kOperands, kTiling.tokens, 2 * channel_pairs(kTiling), kWarps * kLanes>(
        args, first_token(tile), first_channel(tile));
  }

  // `slab` and `first_chunk` count from the tile's origin.
  template <int kChunks>
  NEEDLEFISH_DEVICE static void send(const Accumulator (&chunks)[kChunks], int slab, int slice,
                                     int first_chunk = 0) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const u32 chunk = slab * kSlabChunks + first_chunk + i;
      const SharedAddress place =
          reduction_buffer(chunk / kCluster, rank() * kTiling.slices + slice);
      if (chunk % kCluster == rank()) {
        store_shared(place, chunks[i]);
      } else if constexpr (kCluster > 1) {
        send_to_block(chunk % kCluster, place, chunks[i], delivered());
      }
    }
  }

  // Every math warp calls this, after its sends.
  NEEDLEFISH_DEVICE void add_and_store(const LinearArguments& args, const Tile& tile, int warp) {
    const int token_end = first_token(tile) + min(kTiling.tokens, args.m - first_token(tile));
    parameters_.arrive();
    if (has_pair(tile)) parameters_.write(channel_table(threadIdx.x));
    Tokens::finish_fetch();
    sync_named(kNamedBarrier, kWarps * kLanes);
    if constexpr (kCluster > 1) delivered().wait_for_cluster(0);
#pragma unroll 1
    for (int first = warp; first < owned_chunks(tile); first += kTogether * kWarps) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const bool exists = first + i * kWarps < owned_chunks(tile);
        finish_chunk(args, tile, exists ? first + i * kWarps : first, exists ? token_end : 0);
      }
      // Without this, the compiler prepares for another round, and may spill to do so.
      if constexpr (kMostOwned <= kTogether * kWarps) break;
    }
  }

 private:
  NEEDLEFISH_DEVICE static void finish_chunk(const LinearArguments& args, const Tile& tile,
                                             int owned, int token_end) {
    const u32 chunk = owned * kCluster + rank();
    const u32 channel = chunk / kSlabChunks * kSlabChannels;
    const OutputOrigin origin{
        .token = first_token(tile) + static_cast<int>(chunk % kSlabChunks) * kChunkTokens,
        .token_end = token_end,
        .channel = first_channel(tile) + static_cast<int>(channel)};
    Parameters parameters;
    parameters.read(channel_table((channel + lane_channel(lane_index())) / 2));
    const TokenPair tokens = Tokens().of_chunk(chunk % kSlabChunks);
    Accumulator total = load_shared<Accumulator>(reduction_buffer(owned, 0));
#pragma unroll
    for (int part = 1; part < kParts; ++part)
      total = total + load_shared<Accumulator>(reduction_buffer(owned, part));
    if (kTiling.loop == MainLoop::kMma && args.parts > 1) {
      store_part<1>(args, origin, [&](int) { return total; });
    } else {
      store_values<kOperands, 1>(args, origin,
                                 [&](int) { return parameters.apply(total, tokens); });
    }
  }

  NEEDLEFISH_DEVICE static int first_token(const Tile& tile) {
    return tile.token_tile * kTiling.tokens;
  }

  NEEDLEFISH_DEVICE static int first_channel(const Tile& tile) {
    return tile.first_band * kBandSlabs * kSlabChannels;
  }

  NEEDLEFISH_DEVICE static bool has_pair(const Tile& tile) {
    return 2 * threadIdx.x < tile.width * kBandSlabs * kSlabChannels;
  }

  NEEDLEFISH_DEVICE static SharedAddress channel_table(u32 pair) {
    return shared_base() + kChannelTableOffset + pair * kChannelPairBytes;
  }

  NEEDLEFISH_DEVICE static Barrier delivered() { return {shared_base() + kBarrierOffset}; }

  NEEDLEFISH_DEVICE static int owned_chunks(const Tile& tile) {
    return ceil_div<u32>(tile.width * kBandSlabs * kSlabChunks - rank(), kCluster);
  }

  NEEDLEFISH_DEVICE static SharedAddress reduction_buffer(int owned, int part) {
    return shared_base() + kBufferOffset + (owned * kParts + part) * kChunkBytes +
           lane_index() * 16;
  }

  Parameters parameters_;
};

}  // namespace needlefish::kernels
