// The one thread that keeps the wgmma loop's ring filled: records by bulk copy, and x through a
// tensor map.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/stage_ring.cuh"

namespace needlefish::kernels {

// The first tile of a block of the wgmma loop, and its records of each strip.
template <Tiling kTiling>
struct BlockWork {
  NEEDLEFISH_DEVICE static int first_tile() { return blockIdx.x / kTiling.cluster; }

  NEEDLEFISH_DEVICE static RecordRange records(const LinearArguments& args) {
    return share_of_k(args.strip_records, blockIdx.x % kTiling.cluster, kTiling.cluster);
  }
};

template <Operands kOperands, Tiling kTiling>
class StageProducer {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kRecordBoxes = x_record_bytes(kOperands) / kSwizzledRowBytes;
  static constexpr bool kHasXScales = kOperands.token_terms == TokenTerms::kScaleForEachRecord;

  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;

 public:
  NEEDLEFISH_DEVICE static void prefetch(const LinearArguments& args, const TensorMaps& maps) {
    prefetch_map(x_map(maps, rows_of(args, tile_at(args.grid, Work::first_tile()))));
  }

  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMaps& maps) {
    const auto [begin, end] = Work::records(args);
    Ring ring(shared_base());
    int early = 0;  // Stages that have their weights already.
    if (weights_are_ready(kOperands, args)) {
      const Tile tile = tile_at(args.grid, Work::first_tile());
      Ring ahead = ring;
#pragma unroll 1
      for (int record = begin; record < end && early < kTiling.stages; record += kSlices) {
        fetch_weights(args, tile, record, slices_from(record, end), ahead);
        ahead.advance();
        ++early;
      }
    }
    wait_for_previous_kernel();

    for (int index = Work::first_tile(); index < args.grid.tiles; index += gridDim.x) {
      const Tile tile = tile_at(args.grid, index);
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
        const int absent_warps = (kTiling.width - tile.width) * kSlices * kStripSlabs;
        if (!kTiling.swaps && absent_warps > 0) ring.empty().arrive(absent_warps);
        ring.advance();
      }
      if constexpr (!is_persistent(kTiling)) break;
    }
  }

 private:
  NEEDLEFISH_DEVICE static int slices_from(int record, int end) {
    return kSlices == 1 ? 1 : min(kSlices, end - record);
  }

  NEEDLEFISH_DEVICE static int rows_of(const LinearArguments& args, const Tile& tile) {
    return min(kTokens, args.m - tile.token_tile * kTokens);
  }

  // Rows beyond M keep what the stage holds, and are never stored.
  NEEDLEFISH_DEVICE static const TensorMap& x_map(const TensorMaps& maps, int rows) {
    return rows == kTokens ? maps.x : maps.last_x;
  }

  NEEDLEFISH_DEVICE static int x_scales_bytes(int rows) {
    return kHasXScales ? x_scales_pitch(rows) * sizeof(float) : 0;
  }

  // Also announces all that the stage will receive.
  NEEDLEFISH_DEVICE static void fetch_weights(const LinearArguments& args, const Tile& tile,
                                              int record, int slices, const Ring& ring) {
    const int rows = rows_of(args, tile);
    ring.full().arrive_expecting(slices *
                                 (tile.width * Ring::kRecordBytes +
                                  rows * x_record_bytes(kOperands) + x_scales_bytes(rows)));
#pragma unroll
    for (int strip = 0; strip < kTiling.width; ++strip) {
      if (strip > 0 && strip >= tile.width) break;
      const i64 index = static_cast<i64>(tile.first_band + strip) * args.strip_records + record;
      const u8* const from = args.records + index * Ring::kRecordBytes;
      if constexpr (kTiling.swaps && Ring::kTailBytes > 0) {
        stream_bytes(ring.codes(strip), from, Ring::kCodesBytes, ring.full());
        stream_bytes(ring.tail(strip), from + Ring::kCodesBytes, Ring::kTailBytes, ring.full());
      } else {
        stream_bytes(ring.record(strip, 0), from, slices * Ring::kRecordBytes, ring.full());
      }
    }
  }

  NEEDLEFISH_DEVICE static void fetch_x(const LinearArguments& args, const TensorMaps& maps,
                                        const Tile& tile, int record, int slices,
                                        const Ring& ring) {
    const int rows = rows_of(args, tile);
    const int token = tile.token_tile * kTokens;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice > 0 && slice >= slices) break;
#pragma unroll
      for (int box = 0; box < kRecordBoxes; ++box) {
        const int input = (record + slice) * kRecordInputs + box * kRecordInputs / kRecordBoxes;
        load_box(ring.x_box(slice, box), x_map(maps, rows), token, input, ring.full());
      }
      if constexpr (kHasXScales) {
        const i64 first = static_cast<i64>(record + slice) * x_scales_pitch(args.m) + token;
        load_bytes(ring.x_scales(slice), args.x_scales + first, x_scales_bytes(rows), ring.full());
      }
    }
  }
};

}  // namespace needlefish::kernels
