// The producer is the warp that keeps the wgmma loop's ring filled through TMA. It fetches records
// as bulk copies, and x through a tensor map.
//
// The whole warp runs the loops, and elects a lane only for the copies. Its arithmetic then stays
// in uniform registers. A lone lane would need some 70 vector instructions for each stage, and
// those take time from the tensor core that shares its scheduler.
#pragma once

#include "kernels/epilogue/shared_strip.cuh"
#include "kernels/loops/tile_coordinates.cuh"
#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

// BlockWork gives a block its tiles, and its range of each strip's records. Blocks that multicast
// their weights take one tile of the grid together, each with its own run of the tokens.
template <Operands kOperands, Tiling kTiling>
struct BlockWork {
  NEEDLEFISH_DEVICE static int first_tile() { return blockIdx.x / cluster_blocks(kTiling); }
  NEEDLEFISH_DEVICE static int tile_step() { return gridDim.x / kTiling.multicast; }
  NEEDLEFISH_DEVICE static int multicast_rank() { return blockIdx.x % kTiling.multicast; }

  NEEDLEFISH_DEVICE static Tile tile(const LinearArguments& args, int index) {
    Tile tile = tile_at(args.grid, index);
    if constexpr (kTiling.shares_strip) {
      return half_of(tile, SharedStrip<kOperands, kTiling>::rank());
    }
    tile.token_tile = tile.token_tile * kTiling.multicast + multicast_rank();
    return tile;
  }

  NEEDLEFISH_DEVICE static RecordRange records(const LinearArguments& args) {
    return share_of_k(args.strip_records, blockIdx.x % kTiling.cluster, kTiling.cluster);
  }
};

NEEDLEFISH_DEVICE ExpertTile uniform_tile(ExpertTile tile) {
  auto words = bit_cast<Words<kExpertTileBytes>>(tile);
#pragma unroll
  for (u32& word : words.word) word = uniform(word);
  return bit_cast<ExpertTile>(words);
}

// A consumer warp calls `consume` with each tile of experts that the producer announces. It then
// fills its share of the rows that no expert takes.
template <Operands kOperands, Tiling kTiling, class Consume>
NEEDLEFISH_DEVICE void for_each_expert_tile(const LinearArguments& args,
                                            const StageRing<kOperands, kTiling>& ring,
                                            Consume consume) {
  for (;;) {
    ring.wait_until_full();
    const TileCoordinates<kOperands, kTiling> tile(
        args, uniform_tile(load_shared<ExpertTile>(ring.expert_tile())));
    if (tile.width == 0) {
      if constexpr (kOperands.quantizes_y) return;  // The next layer reads no unused row.
      return fill_rows_from<kOperands, math_warps(kTiling) * kLanes>(args, tile.begin, tile.expert,
                                                                     blockIdx.x, gridDim.x);
    }
    consume(tile);
    // Without this, ptxas assumes that the ring differs by lane, and copies it for each wgmma.
    __syncwarp();
  }
}

template <Operands kOperands, Tiling kTiling>
class StageProducer {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kMulticastBlocks = kTiling.multicast;
  static constexpr int kXRowBytes = x_row_bytes(kTiling, kOperands);
  static constexpr int kXTailBytes = x_tail_bytes(kTiling, kOperands);

  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kOperands, kTiling>;
  using Coordinates = TileCoordinates<kOperands, kTiling>;
  using Weights = Source<kOperands>;
  using Maps = typename Weights::Maps;

 public:
  // This work needs no barrier, so it overlaps their set-up. The result is the block's first tile.
  NEEDLEFISH_DEVICE static Coordinates look_ahead(const LinearArguments& args, const Maps& maps,
                                                  bool is_producer_warp) {
    const Coordinates tile(args, Work::tile(args, Work::first_tile()));
    if (is_producer_warp && elect_one()) {
      Weights::prefetch(maps);
      const int rows = rows_of(args, tile);
      if (kMulticastBlocks == 1 || rows > 0) prefetch_map(x_map(maps, rows));
    }
    return tile;
  }

  // A whole warp calls this.
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const Maps& maps,
                                    const Coordinates& first_tile) {
    if constexpr (kOperands.is_grouped) {
      produce_for_experts(args, maps);
    } else {
      produce(args, maps, first_tile);
    }
  }

 private:
  NEEDLEFISH_DEVICE static void produce(const LinearArguments& args, const Maps& maps,
                                        Coordinates tile) {
    const auto [begin, end] = Work::records(args);
    Ring ring(uniform(shared_base()));
    int record = start(args, maps, tile, {begin, end}, ring);
    for (int index = Work::first_tile();; record = begin) {
#pragma unroll 1
      for (; record < end; record += kSlices) {
        fill_stage(args, maps, tile, record, slices_from(record, end), ring);
      }
      index += Work::tile_step();
      if (!is_persistent(kTiling) || index >= args.grid.tiles) break;
      tile = Coordinates(args, Work::tile(args, index));
    }

    if constexpr (kMulticastBlocks > 1) {
      // The block must stay until the cluster's other blocks have arrived at its
      // barriers.
      for (int stage = 0; stage < kTiling.stages; ++stage, ring.advance()) ring.wait_until_empty();
    }
  }

  // The whole warp finds each tile, and the tile's first stage announces it to the consumers. A
  // tile of no width ends their loop.
  NEEDLEFISH_DEVICE static void produce_for_experts(const LinearArguments& args, const Maps& maps) {
    static_assert(is_persistent(kTiling) && kMulticastBlocks == 1);
    Ring ring(uniform(shared_base()));
    if (weights_are_ready(kTiling, kOperands, args)) {
      fence_for_ended_kernels();  // The offsets are ready too, but L1 may hold older ones.
    } else {
      wait_for_previous_kernel();
    }
    ExpertSchedule<kOperands, kTiling> schedule(args);
#pragma unroll 1
    for (int index = Work::first_tile();; index += Work::tile_step()) {
      const ExpertTile found = uniform_tile(schedule.tile_at(args, index));
      ring.wait_until_empty();
      if (elect_one()) {
        store_shared(ring.expert_tile(), found);
        if (found.width == 0) ring.full().arrive();
      }
      if (found.width == 0) return;
      const Coordinates tile(args, found);
      const bool is_first = index == Work::first_tile();
      int record = is_first ? start(args, maps, tile, {0, args.strip_records}, ring) : 0;
#pragma unroll 1
      for (; record < args.strip_records; ++record) fill_stage(args, maps, tile, record, 1, ring);
    }
  }

  // This waits for the previous kernel. If the weights are ready, the first stages get theirs
  // meanwhile, and their x afterwards. The ring must be empty. The result is the first record
  // that is still to be fetched.
  NEEDLEFISH_DEVICE static int start(const LinearArguments& args, const Maps& maps,
                                     const Coordinates& tile, RecordRange records, Ring& ring) {
    const auto [begin, end] = records;
    int early = 0;  // This many stages have their weights already.
    if (weights_are_ready(kTiling, kOperands, args)) {
      Ring ahead = ring;
#pragma unroll 1
      for (int record = begin; record < end && early < kEarlyStages; record += kSlices) {
        if (elect_one()) fetch_weights(args, maps, tile, record, slices_from(record, end), ahead);
        ahead.advance();
        ++early;
      }
    }
    wait_for_previous_kernel();

    int record = begin;
#pragma unroll 1
    for (; early > 0; --early, record += kSlices, ring.advance()) {
      if (elect_one()) fetch_x(args, maps, tile, record, slices_from(record, end), ring);
    }
    return record;
  }

  NEEDLEFISH_DEVICE static void fill_stage(const LinearArguments& args, const Maps& maps,
                                           const Coordinates& tile, int record, int slices,
                                           Ring& ring) {
    ring.wait_until_empty();
    if (elect_one()) {
      fetch_weights(args, maps, tile, record, slices, ring);
      fetch_x(args, maps, tile, record, slices, ring);
    }
    ring.advance();
  }

  NEEDLEFISH_DEVICE static int slices_from(int record, int end) {
    return kSlices == 1 ? 1 : min(kSlices, end - record);
  }

  // The result is the number of rows of x to fetch. With multicast, a block's last tile may have
  // none. An expert's tile also fetches its neighbours' rows.
  NEEDLEFISH_DEVICE static int rows_of(const LinearArguments& args, const Coordinates& tile) {
    const int rows = min(kTokens, args.m - (kOperands.is_grouped ? 0 : tile.token));
    return kMulticastBlocks == 1 ? rows : max(rows, 0);
  }

  // Rows beyond M keep what the stage holds, and are never stored.
  NEEDLEFISH_DEVICE static const TensorMap& x_map(const TensorMaps& maps, int rows) {
    return rows == kTokens ? maps.x : maps.last_x;
  }

  NEEDLEFISH_DEVICE static int x_tails_bytes(int rows) { return x_tails_pitch(rows) * kXTailBytes; }

  // This also tells the stage's barrier how many bytes to expect, those of x included.
  NEEDLEFISH_DEVICE static void fetch_weights(const LinearArguments& args, const Maps& maps,
                                              const Coordinates& tile, int record, int slices,
                                              const Ring& ring) {
    // Warps that have no strip in a narrow tile have exited, so the producer arrives for them. It
    // must do so before the copy, or the warps of another block in the multicast could run a whole
    // round ahead.
    constexpr bool kWarpsLeave = !kTiling.swaps && !kOperands.is_grouped;
    const int absent_warps = (kTiling.width - tile.width) * kSlices * kStripSlabs;
    if (kWarpsLeave && absent_warps > 0) ring.empty().arrive(Ring::arrivals(absent_warps));
    const int rows = rows_of(args, tile);
    const bool skips = kTiling.shares_strip && !SharedStrip<kOperands, kTiling>::takes(record);
    const int skipped = skips ? tile.shared_strip : -1;
    const int strips = tile.width - (skipped >= 0 ? 1 : 0);
    ring.full().arrive_expecting(
        slices * (strips * Weights::kFetchedBytes + rows * kXRowBytes + x_tails_bytes(rows)));
    // Records that are taken apart need two addresses each, and unrolling them all would spill.
    constexpr int kUnrolled =
        kTiling.swaps && kTiling.width != 3 ? larger(kTiling.width / 2, 1) : kTiling.width;
#pragma unroll(Weights::kUnrollsFetches ? kUnrolled : 1)
    for (int first = 0; first < kTiling.width; first += kMulticastBlocks) {
      const int strip = first + Work::multicast_rank();
      if (strip > 0 && strip >= tile.width) break;
      if (skips && strip == skipped) continue;
      const RecordIndex index = tile.record(strip, record);
      if constexpr (kTiling.swaps && Ring::kTailBytes > 0) {
        const u64 policy = weight_policy(args.rereads_weights);
        const u8* const from = Weights::address_of(args, index);
        stream_bytes<kMulticastBlocks>(ring.codes(strip), from, Ring::kCodesBytes, policy,
                                       ring.full());
        stream_bytes<kMulticastBlocks>(ring.tail(strip), from + Ring::kCodesBytes, Ring::kTailBytes,
                                       policy, ring.full());
      } else {
        Weights::template fetch<kMulticastBlocks, kSlices>(ring.record(strip, 0), args, maps, index,
                                                           slices, ring.full());
      }
    }
  }

  NEEDLEFISH_DEVICE static void fetch_x(const LinearArguments& args, const TensorMaps& maps,
                                        const Coordinates& tile, int record, int slices,
                                        const Ring& ring) {
    const int rows = rows_of(args, tile);
    const int token = tile.token;
    if (kMulticastBlocks > 1 && rows == 0) return;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice > 0 && slice >= slices) break;
#pragma unroll
      for (int box = 0; box < kXRowBytes / Ring::kBoxRowBytes; ++box) {
        constexpr int kBytes = bytes_of(kOperands.x);
        const int column =
            (record + slice) * (kXRowBytes / kBytes) + box * Ring::kBoxRowBytes / kBytes;
        load_box(ring.x_box(slice, box), x_map(maps, rows), token, column, ring.full());
      }
      if constexpr (kXTailBytes > 0) {
        const i64 first = static_cast<i64>(record + slice) * x_tails_pitch(args.m) + token;
        load_bytes(ring.x_tails(slice), args.x_tails + first * kXTailBytes, x_tails_bytes(rows),
                   ring.full());
      }
    }
  }
};

}  // namespace needlefish::kernels
