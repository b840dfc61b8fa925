// The main loop for a few tokens, where a call is little more than one read of the weights.
//
// A block owns a few slabs, and its warps take the records of K in turn. Each warp keeps a ring of
// its own filled with cp.async, so none waits for another until the split-K reduction at the end.
#pragma once

#include "kernels/epilogue/split_k_reduction.cuh"
#include "kernels/loops/mma/warp_product.cuh"
#include "kernels/loops/mma/x_reader.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class SmallMLoop {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlabs = kTiling.width;
  static constexpr int kWarps = kTiling.slices;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kChunks = ceil_div(kTokens, kChunkTokens);
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static constexpr int kSlabBytes = codes_offset(kOperands.format, 1);
  static_assert(kStripSlabs % kSlabs == 0, "a tile lies within one strip");
  static_assert(k_splits(kTiling) > 1, "the output is stored by SplitKReduction");

  using Reduction = SplitKReduction<kOperands, kTiling>;
  // Every SM wants the same few lines of x at once. Without L1 they queue at the slices of L2.
  using X = XReader<kOperands, kTiling, kLanes, Through::kL1>;

  // A warp's stage holds the codes of its slabs, the record's whole tail, and x.
  static constexpr int kTailOffset = kSlabs * kSlabBytes;
  static constexpr int kTailBytes = tail_bytes(kOperands.format);
  static constexpr int kXOffset = weight_slice_bytes(kTiling, kOperands.format);
  static constexpr int kStageBytes = kXOffset + X::kBytes;

  // A WeightReader copies one lane's share of the weights. Each fetch() moves on to the warp's next
  // record.
  class WeightReader {
   public:
    NEEDLEFISH_DEVICE WeightReader(const LinearArguments& args, const Tile& tile, int record) {
      const u32 slab = tile.first_band * kSlabs;
      const u64 index = u64{slab / kStripSlabs} * static_cast<u32>(args.strip_records) + record;
      const u8* const lane_bytes = args.records + index * kRecordBytes + lane_index() * 16;
      codes_ = lane_bytes + slab % kStripSlabs * kSlabBytes;
      tail_ = lane_bytes + kStripSlabs * kSlabBytes;
    }

    NEEDLEFISH_DEVICE void fetch(SharedAddress stage) {
      const SharedAddress place = stage + lane_index() * 16;
      stream_together<kTailOffset, kLanes>(place, codes_, lane_index());
      stream_together<kTailBytes, kLanes>(place + kTailOffset, tail_, lane_index());
      codes_ += kWarps * kRecordBytes;
      tail_ += kWarps * kRecordBytes;
    }

   private:
    const u8* codes_;
    const u8* tail_;
  };

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args) {
    const int warp = warp_index();
    Tile tile = tile_at(args.grid, blockIdx.x / kTiling.cluster);
    tile.width = 1;  // The width is always 1 here, and this tells the compiler so.
    const auto [begin, end] = share_of_k(args.strip_records, Reduction::rank(), kTiling.cluster);
    const int records = ceil_div<u32>(end - begin - warp, kWarps);
    const SharedAddress ring = uniform(shared_base()) + warp * kStages * kStageBytes;
    WeightReader weights(args, tile, begin + warp);
    X x(args, tile.token_tile * kTokens, begin + warp, lane_index());
    allow_next_kernel();

    // Fill the ring. The weights may be fetched while the previous kernel still makes x.
    const bool early = weights_are_ready(kTiling, kOperands, args);
#pragma unroll 1
    for (int stage = 0; early && stage < min(kStages, records); ++stage) {
      weights.fetch(ring + stage * kStageBytes);
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage < records) {
        if (!early) weights.fetch(ring + stage * kStageBytes);
        x.fetch(ring + stage * kStageBytes + kXOffset);
      }
      commit_copies();
    }

    // Prepare the reduction and the epilogue while the first copies are under way.
    if constexpr (kTiling.cluster > 1) {
      if (warp == 0 && elect_one()) {
        Reduction::init_barrier();
        fence_barrier_init();
      }
      __syncwarp();
    }
    Reduction::start();
    Reduction reduction;
    reduction.load_parameters(args, tile);
    const u32 channel = tile.first_band * kSlabs * kSlabChannels;
    WarpProduct<kOperands, kTiling, kSlabs, kChunks> product;
    product.start(args, channel);

    // Multiply each record, and refill its stage.
    SharedAddress stage = ring;
#pragma unroll 1
    for (int left = records; left > 0; --left) {
      const RecordView<kOperands> place(stage, stage + kTailOffset - kStripSlabs * kSlabBytes,
                                        channel % kStripChannels);
      wait_for_copies<kStages - 1>();
      __syncwarp();
      product.add_record(place, stage + kXOffset, stage + kXOffset + X::kScalesOffset);
      __syncwarp();
      if (left > kStages) {
        weights.fetch(stage);
        x.fetch(stage + kXOffset);
      }
      commit_copies();
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    }

    // Add up the warps' partial results, and store y.
    product.finish();
    Reduction::wait_for_buffers();
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) Reduction::send(product.accumulators[i], i, warp);
    reduction.add_and_store(args, tile, warp);
  }
};

}  // namespace needlefish::kernels
