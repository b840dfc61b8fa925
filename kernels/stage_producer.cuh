// The one thread that keeps the wgmma loop's ring filled: records by bulk copy, and x through a
// tensor map.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/stage_ring.cuh"

namespace needlefish::kernels {

// The tiles of a block of the wgmma loop, and its records of each strip. Sharers take one of the
// grid's tiles together, each its own run of the tokens.
template <Tiling kTiling>
struct BlockWork {
  NEEDLEFISH_DEVICE static int first_tile() { return blockIdx.x / cluster_blocks(kTiling); }
  NEEDLEFISH_DEVICE static int tile_step() { return gridDim.x / kTiling.sharers; }
  NEEDLEFISH_DEVICE static int sharer() { return blockIdx.x % kTiling.sharers; }

  NEEDLEFISH_DEVICE static Tile tile(const LinearArguments& args, int index) {
    Tile tile = tile_at(args.grid, index);
    tile.token_tile = tile.token_tile * kTiling.sharers + sharer();
    return tile;
  }

  NEEDLEFISH_DEVICE static RecordRange records(const LinearArguments& args) {
    return share_of_k(args.strip_records, blockIdx.x % kTiling.cluster, kTiling.cluster);
  }
};

template <Operands kOperands, Tiling kTiling>
class StageProducer {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kSharers = kTiling.sharers;
  static constexpr int kXRowBytes = x_row_bytes(kTiling, kOperands);
  static constexpr int kXTailBytes = x_tail_bytes(kTiling, kOperands);

  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;

 public:
  NEEDLEFISH_DEVICE static void prefetch(const LinearArguments& args, const TensorMaps& maps) {
    const int rows = rows_of(args, Work::tile(args, Work::first_tile()));
    if (kSharers == 1 || rows > 0) prefetch_map(x_map(maps, rows));
  }

  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMaps& maps) {
    const auto [begin, end] = Work::records(args);
    Ring ring(shared_base());
    int early = 0;  // Stages that have their weights already.
    if (weights_are_ready(kOperands, args)) {
      const Tile tile = Work::tile(args, Work::first_tile());
      Ring ahead = ring;
#pragma unroll 1
      for (int record = begin; record < end && early < kTiling.stages; record += kSlices) {
        fetch_weights(args, tile, record, slices_from(record, end), ahead);
        ahead.advance();
        ++early;
      }
    }
    wait_for_previous_kernel();

    for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
      const Tile tile = Work::tile(args, index);
#pragma unroll 1
      for (int record = begin; record < end; record += kSlices) {
        const int slices = slices_from(record, end);
        if (early > 0) {
          --early;
        } else {
          ring.wait_until_empty();
          fetch_weights(args, tile, record, slices, ring);
        }
        fetch_x(args, maps, tile, record, slices, ring);
        ring.advance();
      }
      if constexpr (!is_persistent(kTiling)) break;
    }

    if constexpr (kSharers > 1) {  // The block must outlive the others' arrivals at its barriers.
      for (int stage = 0; stage < kTiling.stages; ++stage, ring.advance()) ring.wait_until_empty();
    }
  }

 private:
  NEEDLEFISH_DEVICE static int slices_from(int record, int end) {
    return kSlices == 1 ? 1 : min(kSlices, end - record);
  }

  // A sharer's last tile may have none.
  NEEDLEFISH_DEVICE static int rows_of(const LinearArguments& args, const Tile& tile) {
    const int rows = min(kTokens, args.m - tile.token_tile * kTokens);
    return kSharers == 1 ? rows : max(rows, 0);
  }

  // Rows beyond M keep what the stage holds, and are never stored.
  NEEDLEFISH_DEVICE static const TensorMap& x_map(const TensorMaps& maps, int rows) {
    return rows == kTokens ? maps.x : maps.last_x;
  }

  NEEDLEFISH_DEVICE static int x_tails_bytes(int rows) { return x_tails_pitch(rows) * kXTailBytes; }

  // Also announces all that the stage will receive.
  NEEDLEFISH_DEVICE static void fetch_weights(const LinearArguments& args, const Tile& tile,
                                              int record, int slices, const Ring& ring) {
    // For the warps that have no strip. Any later, a sharer's warps could be a round ahead of it.
    const int absent_warps = (kTiling.width - tile.width) * kSlices * kStripSlabs * kSharers;
    if (!kTiling.swaps && absent_warps > 0) ring.empty().arrive(absent_warps);
    const int rows = rows_of(args, tile);
    ring.full().arrive_expecting(
        slices * (tile.width * Ring::kRecordBytes + rows * kXRowBytes + x_tails_bytes(rows)));
#pragma unroll
    for (int first = 0; first < kTiling.width; first += kSharers) {
      const int strip = first + Work::sharer();
      if (strip > 0 && strip >= tile.width) break;
      const i64 index = static_cast<i64>(tile.first_band + strip) * args.strip_records + record;
      const u8* const from = args.records + index * Ring::kRecordBytes;
      if constexpr (kTiling.swaps && Ring::kTailBytes > 0) {
        stream_bytes<kSharers>(ring.codes(strip), from, Ring::kCodesBytes, ring.full());
        stream_bytes<kSharers>(ring.tail(strip), from + Ring::kCodesBytes, Ring::kTailBytes,
                               ring.full());
      } else {
        stream_bytes<kSharers>(ring.record(strip, 0), from, slices * Ring::kRecordBytes,
                               ring.full());
      }
    }
  }

  NEEDLEFISH_DEVICE static void fetch_x(const LinearArguments& args, const TensorMaps& maps,
                                        const Tile& tile, int record, int slices,
                                        const Ring& ring) {
    const int rows = rows_of(args, tile);
    const int token = tile.token_tile * kTokens;
    if (kSharers > 1 && rows == 0) return;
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
