// The main loop for a few tokens, where a call is little more than one read of the weights.
//
// A block owns a few slabs, and its warps take the records of K in turn. Each warp keeps a ring of
// its own filled with cp.async, so none waits for another until their sums meet at the end.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/split_sum.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling, class Decoder>
class SmallMLoop {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlabs = kTiling.width;
  static constexpr int kWarps = kTiling.slices;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kChunks = ceil_div(kTokens, kChunkTokens);
  static constexpr int kRecordBytes = record_bytes(kOperands.format);
  static_assert(kTokens % 2 == 0, "each half of a warp copies a row of x");
  static_assert(kStripSlabs % kSlabs == 0, "a tile lies within one strip");
  static_assert(k_splits(kTiling) > 1, "the output is stored by SplitSum");

  // A warp's stage: the codes of its slabs, all that follows the record's codes, and rows of x.
  static constexpr int kTailOffset = codes_offset(kSlabs, 0, 0);
  static constexpr int kTailBytes = kRecordBytes - kCodeBytes;
  static constexpr int kXOffset = kTailOffset + round_up(kTailBytes, kLineBytes);
  static constexpr int kStageBytes =
      (x_stage_bytes(kTiling) + weight_stage_bytes(kTiling, kOperands.format)) / kWarps;
  static_assert(kStageBytes >= kXOffset + kTokens * kPaddedRowBytes);

  using Sum = SplitSum<kOperands, kTiling>;
  using Terms = ChannelTerms<kOperands, Decoder>;

  // A lane's place in the two operands. Each fetch() moves on to the warp's next record.
  class Reader {
   public:
    NEEDLEFISH_DEVICE Reader(const LinearArguments& args, const Tile& tile, int record)
        : x_stride_(args.x_stride) {
      const u32 slab = tile.first_band * kSlabs;
      const u64 index = u64{slab / kStripSlabs} * static_cast<u32>(args.strip_records) + record;
      const u8* const lane_bytes = args.records + index * kRecordBytes + lane_index() * 16;
      codes_ = lane_bytes + codes_offset(slab % kStripSlabs, 0, 0);
      tail_ = lane_bytes + kCodeBytes;

      const int token = tile.token_tile * kTokens + lane_index() / 16;
      const int input = record * kRecordInputs + lane_index() % 16 * 8;
      x_ = args.x + token * args.x_stride + input;
      rows_left_ = args.m - token;
      bytes_left_ = 2 * (args.k - input);
    }

    NEEDLEFISH_DEVICE void fetch(SharedAddress stage) {
      const SharedAddress place = stage + lane_index() * 16;
#pragma unroll
      for (int offset = 0; offset < kTailOffset; offset += kLanes * 16) {
        stream_async(place + offset, codes_ + offset);
      }
#pragma unroll
      for (int offset = 0; offset < kTailBytes; offset += kLanes * 16) {
        if (offset + lane_index() * 16 < kTailBytes) {
          stream_async(place + kTailOffset + offset, tail_ + offset);
        }
      }
      // Beyond K this writes zeros. Rows beyond M keep what they hold, and are never stored.
      const SharedAddress x_place = place + kXOffset + lane_index() / 16 * (kPaddedRowBytes - 256);
#pragma unroll
      for (int row = 0; row < kTokens; row += 2) {
        if (row < rows_left_) {
          copy_async(x_place + row * kPaddedRowBytes, x_ + row * x_stride_,
                     max(0, min(16, bytes_left_)));
        }
      }
      codes_ += kWarps * kRecordBytes;
      tail_ += kWarps * kRecordBytes;
      x_ += kWarps * kRecordInputs;
      bytes_left_ -= 2 * kWarps * kRecordInputs;
    }

   private:
    const u8* codes_;
    const u8* tail_;
    const u16* x_;
    i64 x_stride_;
    int rows_left_;
    int bytes_left_;
  };

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args) {
    const int warp = warp_index();
    Tile tile = tile_at(args.grid, blockIdx.x / kTiling.cluster);
    tile.width = 1;  // As it always is; now the compiler knows.
    const auto [begin, end] = share_of_k(args.strip_records, Sum::rank(), kTiling.cluster);
    const int records = ceil_div<u32>(end - begin - warp, kWarps);
    const SharedAddress ring = uniform(shared_base()) + warp * kStages * kStageBytes;
    Reader reader(args, tile, begin + warp);
    allow_next_kernel();
    wait_for_previous_kernel();

#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage < records) reader.fetch(ring + stage * kStageBytes);
      commit_copies();
    }

    if constexpr (kTiling.cluster > 1) {
      if (warp == 0 && elect_one()) {
        Sum::init_barrier(tile);
        fence_barrier_init();
      }
      __syncwarp();
    }
    Sum::start();
    const int channel = tile.first_band * kSlabs * kSlabChannels + lane_channel(lane_index());
    Terms terms[kSlabs];
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      terms[i] = Terms(args, channel + i * kSlabChannels, Sum::rank() == 0 && warp == 0);
    }

    Chunk sums[kSlabs][kChunks] = {};
    SharedAddress stage = ring;
#pragma unroll 1
    for (int left = records; left > 0; --left) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      multiply(sums, stage, channel % kStripChannels);
      __syncwarp();
      if (left > kStages) reader.fetch(stage);
      commit_copies();
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    }

    Sum::wait_for_inboxes();
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      terms[i].apply(sums[i]);
      Sum::send(sums[i], i, warp);
    }
    Sum::add_and_store(args, tile, warp);
  }

 private:
  // `channel` is the lane's first, within the strip.
  NEEDLEFISH_DEVICE static void multiply(Chunk (&sums)[kSlabs][kChunks], SharedAddress stage,
                                         u32 channel) {
    const SharedBytes lane_codes{stage + codes_offset(0, 0, lane_index())};
    const SharedBytes record{stage + kTailOffset - kCodeBytes};  // Only its tail is there.
    // With fewer than 8 tokens, the spare columns repeat them and are never stored.
    const SharedAddress lane_row = stage + kXOffset + lane_index() / 8 * 16 +
                                   lane_index() % smaller(kTokens, kChunkTokens) * kPaddedRowBytes;
    Decoder decoders[kSlabs];
    Words<16> codes[kSlabs];  // Four steps.
    Words<16> x[kChunks];     // Two steps.
#pragma unroll
    for (int step = 0; step < kRecordSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        if (step % kHalfSteps == 0) {
          codes[i] = lane_codes.load<16>(codes_offset(i, step / kHalfSteps, 0));
        }
        if (step % Decoder::kSlotSteps == 0) {
          decoders[i].set_slot(Decoder::load_slot(record, channel, step / Decoder::kSlotSteps, i));
        }
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks && step % 2 == 0; ++chunk) {
        x[chunk] = load_matrices(lane_row + chunk * kChunkTokens * kPaddedRowBytes +
                                 step * kStepInputs * 2);
      }
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        const Fragment a = decoders[i].decode(codes[i].word[step % kHalfSteps]);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const u32* const b = x[chunk].word + step % 2 * 2;
          mma<kOperands.x>(sums[i][chunk], a, b[0], b[1]);
        }
      }
    }
  }
};

}  // namespace needlefish::kernels
