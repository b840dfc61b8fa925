// The main loop for GPUs without wgmma. It needs only what Ampere has: cp.async and mma.sync.
//
// All threads fill one ring of stages. A stage has a record for every strip and slice of the tile,
// and the rows of x that go with them. In one slice, a warp multiplies its share of a strip by its
// share of the tokens. Where tiles are few, split-K also divides the work between blocks, along the
// grid's y.
#pragma once

#include "kernels/epilogue/split_k_reduction.cuh"
#include "kernels/epilogue/store.cuh"
#include "kernels/loops/mma/warp_product.cuh"
#include "kernels/loops/mma/x_reader.cuh"
#include "kernels/loops/tile_coordinates.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class MmaLoop {
  static constexpr int kStrips = kTiling.width;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kSlabWarps = slab_warps(kTiling, kOperands);
  static constexpr int kSlabs = kStripSlabs / kSlabWarps;
  static constexpr int kWarpTokens = kTiling.tokens / (kTiling.strip_warps / kSlabWarps);
  static constexpr int kChunks = kWarpTokens / kChunkTokens;
  static constexpr int kSliceThreads = math_warps(kTiling) / kSlices * kLanes;
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static_assert(kTiling.cluster == 1 && kWarpTokens % kChunkTokens == 0);

  using Coordinates = TileCoordinates<kOperands, kTiling>;
  using Reduction = SplitKReduction<kOperands, kTiling>;
  using Tokens = TokenTable<kOperands, kTiling>;
  using X = XReader<kOperands, kTiling, kSliceThreads, Through::kL2>;
  template <int kWarpSlabs>
  using Product = WarpProduct<kOperands, kTiling, kWarpSlabs, kChunks>;

  // For each slice, a stage holds its strips' records and then x.
  static constexpr int kRecordPitch = round_up(kRecordBytes, kLineBytes);
  static constexpr int kXOffset = kStrips * kRecordPitch;
  static constexpr int kSliceBytes = kXOffset + X::kBytes;
  static constexpr int kStageBytes = kSlices * kSliceBytes;
  static_assert(kXOffset == weight_slice_bytes(kTiling, kOperands.format));

  // A Reader copies one thread's share of both operands. A slice's threads share x, and a strip's
  // threads share its record.
  class Reader {
   public:
    NEEDLEFISH_DEVICE Reader(const LinearArguments& args, const Coordinates& tile, int record,
                             int strip, u32 strip_thread)
        : x_(args, tile.token, record, threadIdx.x % kSliceThreads),
          weights_(args, tile.record(strip, record), strip * kRecordPitch, strip_thread),
          has_strip_(strip < tile.width) {}

    // Each call moves on to the slice's next record.
    NEEDLEFISH_DEVICE void fetch(const LinearArguments& args, SharedAddress stage) {
      if (has_strip_) weights_.copy(args, stage);
      x_.fetch(stage + kXOffset);
      weights_.advance(kSlices);
    }

   private:
    X x_;
    typename Source<kOperands>::template Copier<kSliceThreads / kStrips> weights_;
    bool has_strip_;
  };

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args) {
    allow_next_kernel();
    if constexpr (kOperands.is_grouped) {
      // There are blocks for the most tiles that any offsets can make, and one more.
      static_assert(kSlices == 1);
      wait_for_previous_kernel();
      ExpertSchedule<kOperands, kTiling> schedule(args);
      const Coordinates tile(args, schedule.tile_at(args, blockIdx.x));
      if (tile.width > 0) return multiply(args, tile);
      const u32 tiles = schedule.tiles(args);
      fill_rows_from<kOperands, kSliceThreads>(args, tile.begin, tile.expert, blockIdx.x - tiles,
                                               gridDim.x - tiles);
    } else {
      multiply(args, {args, tile_at(args.grid, blockIdx.x)});
    }
  }

 private:
  NEEDLEFISH_DEVICE static void multiply(const LinearArguments& args, const Coordinates& tile) {
    const u32 warp = warp_index();
    int strip = warp % kStrips;
    int first_slab = warp / kStrips % kSlabWarps * kSlabs;
    if constexpr (spreads_narrow_tiles(kTiling, kOperands)) {
      // Four warps take the first two strips, and each of the others takes one slab of the third.
      if (tile.width < kStrips) {
        if (warp >= 4) return multiply_slabs<1>(args, tile, warp, /*strip=*/2, warp - 4);
        strip = warp % 2;
        first_slab = warp / 2 * kSlabs;
      }
    }
    multiply_slabs<kSlabs>(args, tile, warp, strip, first_slab);
  }

  template <int kWarpSlabs>
  NEEDLEFISH_DEVICE static void multiply_slabs(const LinearArguments& args, const Coordinates& tile,
                                               u32 warp, int strip, int first_slab) {
    const u32 strip_warp = warp / kStrips % kTiling.strip_warps;
    const int token_warp = strip_warp / kSlabWarps;
    const int first_row = token_warp * kWarpTokens;
    const int slice = warp / (kSliceThreads / kLanes);
    const int channel = (tile.first_band + strip) * kStripChannels + first_slab * kSlabChannels;
    const bool has_work = strip < tile.width;
    const auto [begin, end] = share_of_k(args.strip_records, blockIdx.y, args.parts);
    const int records = ceil_div<u32>(end - begin - slice, kSlices);
    const SharedAddress ring = uniform(shared_base()) + slice * kSliceBytes;
    Reader reader(args, tile, begin + slice, warp % kStrips, strip_warp * kLanes + lane_index());
    wait_for_previous_kernel();

    // Two warps share a scheduler. One issues its copies before the barrier and one after, so that
    // each hides them behind the other's multiplications. The early warp is one stage less far
    // ahead.
    const bool fetches_early = kStages > 2 && math_warps(kTiling) > 4 && warp / 4 % 2 == 1;
    const auto next = [&](SharedAddress stage) {
      return stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    };
    SharedAddress to_fill = ring;
    int unfetched = records;
    const auto fetch = [&] {
      if (unfetched-- > 0) reader.fetch(args, to_fill);
      commit_copies();
      to_fill = next(to_fill);
    };
#pragma unroll 1
    for (int stage = fetches_early ? 2 : 1; stage < kStages; ++stage) fetch();

    Product<kWarpSlabs> product;
    if (has_work) product.start(args, channel, tile.expert);
    SharedAddress stage = ring;
#pragma unroll 1
    for (int left = records; left > 0; --left, stage = next(stage)) {
      if (!fetches_early) wait_for_stage(slice);
      fetch();
      if (fetches_early) wait_for_stage(slice);
      if (!has_work) continue;
      const SharedAddress record = stage + strip * kRecordPitch;
      product.add_record(RecordView<kOperands>(record + first_slab * slab_bytes(kOperands.format),
                                               record, first_slab * kSlabChannels),
                         stage + kXOffset + first_row * padded_row_bytes(kOperands),
                         stage + kXOffset + X::kScalesOffset + first_row * sizeof(float));
    }
    // A slice that is one record short still meets as often as the others. racecheck would
    // otherwise pair the barriers below with the wrong ones, and report races that cannot happen.
    if (kSlices > 1 && records * kSlices < end - begin) wait_for_stage(slice);

    product.finish();

    // The epilogue's parameters are loaded only now, because the accumulators left no registers for
    // them.
    if constexpr (kSlices > 1) {
      Reduction reduction;
      const Tile whole{tile.token / kTiling.tokens, tile.first_band, tile.width};
      reduction.load_parameters(args, whole);
      Reduction::wait_for_buffers();
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs && has_work; ++slab) {
        Reduction::send(product.accumulators[slab], strip * kStripSlabs + first_slab + slab, slice,
                        token_warp * kChunks);
      }
      reduction.add_and_store(args, whole, warp);
    } else {
      Tokens().template fetch<kSliceThreads>(args, tile.token, threadIdx.x);
      Tokens::finish_fetch();
      if constexpr (!Tokens::kIsEmpty) sync_block_from_any_path();
      const OutputOrigin origin{tile.token + first_row, tile.end, channel, tile.begin};
      if (has_work) store(args, product, origin, token_warp * kChunks, tile.expert);
    }
  }

  template <int kWarpSlabs>
  NEEDLEFISH_DEVICE static void store(const LinearArguments& args,
                                      const Product<kWarpSlabs>& product, OutputOrigin origin,
                                      int first_chunk, int expert) {
    ChannelParameters<kOperands, scaling_of(kTiling, kOperands)> parameters[kWarpSlabs];
#pragma unroll
    for (int slab = 0; slab < kWarpSlabs; ++slab) {
      parameters[slab].load(
          args, origin.channel + slab * kSlabChannels + lane_channel(lane_index()), expert);
    }
#pragma unroll
    for (int slab = 0; slab < kWarpSlabs; ++slab, origin.channel += kSlabChannels) {
      const auto& accumulators = product.accumulators[slab];
      if (args.parts > 1) {
        store_part<kChunks>(args, origin, [&](int i) { return accumulators[i]; });
        continue;
      }
      parameters[slab].arrive();
      store_values<kOperands, kChunks>(args, origin, [&](int i) {
        return parameters[slab].apply(accumulators[i], Tokens().of_chunk(first_chunk + i));
      });
    }
  }

  // The call returns when the next stage is full, and all of the slice's warps have left the one
  // before. Slices share nothing until the end, so each has a barrier of its own, numbered after
  // SplitKReduction's.
  NEEDLEFISH_DEVICE static void wait_for_stage(int slice) {
    wait_for_copies<kStages - 2>();
    sync_named_from_any_path(2 + (kSlices == 1 ? 0 : slice), kSliceThreads);
  }
};

}  // namespace needlefish::kernels
