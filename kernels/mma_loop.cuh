// The main loop for GPUs without wgmma. It needs only what Ampere has: cp.async and mma.sync.
//
// All threads fill one ring of stages, each with a record of every strip and slice of the tile, and
// the rows of x that go with them. A warp multiplies one strip by up to 64 tokens, in one slice.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/split_sum.cuh"
#include "kernels/warp_product.cuh"
#include "kernels/x_reader.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class MmaLoop {
  static constexpr int kStrips = kTiling.width;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kWarpTokens = kTiling.tokens / token_warps(kTiling);
  static constexpr int kChunks = kWarpTokens / kChunkTokens;
  static constexpr int kSliceThreads = block_threads(kTiling) / kSlices;
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static_assert(kTiling.cluster == 1 && kWarpTokens % kChunkTokens == 0);
  static_assert(kSlices == 1 || token_warps(kTiling) == 1, "SplitSum takes whole slabs");

  // A stage: for each slice, its strips' records and then its rows of x.
  static constexpr int kRecordPitch = round_up(kRecordBytes, kLineBytes);
  static constexpr int kXOffset = kStrips * kRecordPitch;
  static constexpr int kSliceBytes = kXOffset + x_stage_bytes(kTiling) / kSlices;
  static constexpr int kStageBytes = kSlices * kSliceBytes;
  static_assert(kSlices * kXOffset == weight_stage_bytes(kTiling, kOperands.format));

  using Sum = SplitSum<kOperands, kTiling>;

  // A thread's place in the two operands. Each fetch() moves on to its slice's next record.
  class Reader {
   public:
    NEEDLEFISH_DEVICE Reader(const LinearArguments& args, const Tile& tile, int slice)
        : thread_(threadIdx.x % kSliceThreads),
          x_(args, tile.token_tile * kTiling.tokens, slice, thread_),
          strip_bytes_(static_cast<i64>(args.strip_records) * kRecordBytes),
          weights_(args.records + tile.first_band * strip_bytes_ + slice * kRecordBytes +
                   thread_ * 16),
          strips_(tile.width) {}

    NEEDLEFISH_DEVICE void fetch(SharedAddress stage) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (strip > 0 && strip >= strips_) break;
        stream_together<kRecordBytes, kSliceThreads>(stage + strip * kRecordPitch + thread_ * 16,
                                                     weights_ + strip * strip_bytes_, thread_);
      }
      x_.fetch(stage + kXOffset);
      weights_ += kSlices * kRecordBytes;
      x_.advance(kSlices);
    }

   private:
    u32 thread_;
    XReader<kTiling.tokens, kSliceThreads, Through::kL2> x_;
    i64 strip_bytes_;
    const u8* weights_;
    int strips_;
  };

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args) {
    const u32 warp = warp_index();
    const int strip = warp % kStrips;
    const int first_row = warp / kStrips % token_warps(kTiling) * kWarpTokens;
    const int slice = warp / (kSliceThreads / kLanes);
    const Tile tile = tile_at(args.grid, blockIdx.x);
    const int token = tile.token_tile * kTiling.tokens + first_row;
    const int channel = (tile.first_band + strip) * kStripChannels;
    const bool has_work = strip < tile.width && (first_row == 0 || token < args.m);
    const int records = ceil_div<u32>(args.strip_records - slice, kSlices);
    const SharedAddress ring = uniform(shared_base()) + slice * kSliceBytes;
    Reader reader(args, tile, slice);
    allow_next_kernel();
    wait_for_previous_kernel();

#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (stage < records) reader.fetch(ring + stage * kStageBytes);
      commit_copies();
    }

    Chunk sums[kStripSlabs][kChunks] = {};
    SharedAddress stage = ring;
    SharedAddress previous = ring + (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int left = records; left > 0; --left) {
      wait_for_copies<kStages - 2>();
      sync_slice(slice);  // This stage is full, and every warp has left the previous one.
      if (left >= kStages) reader.fetch(previous);
      commit_copies();
      if (has_work) {
        const SharedAddress record = stage + strip * kRecordPitch;
        const RecordPlace place{.codes = {record + lane_index() * kLoadBytes},
                                .record = {record},
                                .channel = static_cast<u32>(lane_channel(lane_index()))};
        multiply_record<kOperands, kWarpTokens>(sums, place,
                                                stage + kXOffset + first_row * kPaddedRowBytes);
      }
      previous = stage;
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    }

    // Only now: beside this many sums, there are no registers to hold the terms in.
    ChannelTerms<kOperands> terms[kStripSlabs];
#pragma unroll
    for (int slab = 0; slab < kStripSlabs && has_work; ++slab) {
      terms[slab].load(args, channel + slab * kSlabChannels + lane_channel(lane_index()),
                       slice == 0);
    }
    if constexpr (kSlices > 1) Sum::wait_for_inboxes();
#pragma unroll
    for (int slab = 0; slab < kStripSlabs && has_work; ++slab) {
      terms[slab].apply(sums[slab]);
      if constexpr (kSlices > 1) {
        Sum::send(sums[slab], strip * kStripSlabs + slab, slice);
      } else {
        store_chunks<kOperands>(args, sums[slab], token, args.m, channel + slab * kSlabChannels);
      }
    }
    if constexpr (kSlices > 1) Sum::add_and_store(args, tile, warp);
  }

 private:
  // Slices share nothing until the end, so each has a barrier of its own, after SplitSum's.
  NEEDLEFISH_DEVICE static void sync_slice(int slice) {
    if constexpr (kSlices == 1) {
      __syncthreads();
    } else {
      sync_named(2 + slice, kSliceThreads);
    }
  }
};

}  // namespace needlefish::kernels
