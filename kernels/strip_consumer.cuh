// The usual consumer of the wgmma loop: weights are A, and a warpgroup owns one strip of the tile
// and one slice of each stage. It decodes a few steps into registers while the tensor cores
// multiply the previous few; codes that form a tile need no decoding, and stay where they are.
#pragma once

#include "kernels/ptx/wgmma.cuh"
#include "kernels/sparse_tiles.cuh"
#include "kernels/split_sum.cuh"
#include "kernels/stage_producer.cuh"
#include "kernels/staged_output.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StripConsumer {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr Scaling kScaling = scaling_of(kTiling, kOperands);
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kChunks = kTiling.tokens / kChunkTokens;
  static constexpr int kSteps = record_steps(kFormat);
  static constexpr int kXStepBytes = step_x_bytes(kFormat);
  static constexpr int kBoxSteps = kSwizzledRowBytes / kXStepBytes;
  static constexpr bool kSplitsK = k_splits(kTiling) > 1;
  static_assert(kScaling != Scaling::kOnSums || kFormat.slots == 1);

  // Steps to a commit group. Beside the sums there must be room for three groups' fragments, or
  // ptxas serialises the wgmmas. A sparse record, or one of 8-bit x that must drain anyway, is one
  // group.
  static constexpr int kSpareRegisters = spare_registers(kTiling, kOperands);
  static constexpr int kBatchSteps =
      kFormat.is_sparse || is_tile(kFormat.code) ||
              (kScaling == Scaling::kOnSums && bytes_of(kOperands.x) == 1)
          ? kSteps
          : smaller(kSteps / 2, kSpareRegisters >= 64 ? 4 : (kSpareRegisters >= 56 ? 2 : 1));

  using Weights = Decoder<kOperands, kScaling>;
  using Sum = Sums<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;
  using Split = SplitSum<kOperands, kTiling>;
  using Tokens = TokenTable<kOperands, kTiling>;

  // A consumer warp's part of the tile.
  struct Seat {
    int strip;
    int slice;
    int slab;
  };

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMap& y_map, int warp) {
    const Seat seat{warp / kStripSlabs / kSlices, warp / kStripSlabs % kSlices, warp % kStripSlabs};
    if constexpr (kSplitsK) {
      consume_part_of_k(args, seat, warp);
    } else {
      consume_tiles(args, y_map, seat);
    }
  }

 private:
  NEEDLEFISH_DEVICE static int slab_channel(const Tile& tile, Seat seat) {
    return (tile.first_band + seat.strip) * kStripChannels + seat.slab * kSlabChannels;
  }

  NEEDLEFISH_DEVICE static void consume_tiles(const LinearArguments& args, const TensorMap& y_map,
                                              Seat seat) {
    constexpr bool kStagesOutput = stages_output(kTiling, kOperands);
    const StagedOutput<kOperands, kTiling> staged(seat.strip, seat.slab);
    const Tokens tokens(seat.strip);
    Ring ring(uniform(shared_base()));
    for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
      const Tile tile = Work::tile(args, index);
      if (seat.strip >= tile.width) break;  // Later tiles are no wider.
      const int token = tile.token_tile * kTiling.tokens;
      const int channel = slab_channel(tile, seat);
      ChannelTerms<kOperands, kScaling> terms;
      terms.load(args, channel + lane_channel(lane_index()));
      tokens.template fetch<kWarpgroupThreads>(args, token, threadIdx.x % kWarpgroupThreads);
      Weights weights;
      weights.start(args, channel + lane_channel(lane_index()));

      Sum sums[kChunks] = {};
      multiply(sums, weights, ring, args.strip_records, seat);

      terms.arrive();
      Tokens::finish_fetch();
      const auto values = [&](int i) { return terms.apply(sums[i], tokens.of_chunk(i)); };
      if constexpr (kStagesOutput) {  // Which begins and ends with a barrier.
        store_staged(staged, y_map, {token, args.m, channel}, seat, values);
      } else {
        if constexpr (!Tokens::kIsEmpty) sync_warpgroup(seat.strip);
        store_values<kOperands, kChunks>(args, {token, args.m, channel}, values);
        if constexpr (!Tokens::kIsEmpty) sync_warpgroup(seat.strip);
      }
    }
    if constexpr (kStagesOutput) staged.finish();
  }

  template <class GetChunk>
  NEEDLEFISH_DEVICE static void store_staged(const StagedOutput<kOperands, kTiling>& staged,
                                             const TensorMap& y_map, Corner corner, Seat seat,
                                             GetChunk chunk) {
    constexpr int kBoxChunks = kTiling.staged_tokens / kChunkTokens;
    static_assert(kChunks % kBoxChunks == 0);
    const int byte = (seat.slab * kSlabChannels + lane_channel(lane_index())) * 2;
#pragma unroll
    for (int first = 0; first < kChunks; first += kBoxChunks) {
      staged.store(y_map, corner.token + first * kChunkTokens,
                   corner.channel - seat.slab * kSlabChannels, [&](SharedAddress box) {
#pragma unroll
                     for (int i = 0; i < kBoxChunks; ++i) {
                       const Chunk values = chunk(first + i);
#pragma unroll
                       for (int j = 0; j < 2; ++j) {
                         const auto [even, odd] = token_of(values, j);
                         const int within_chunk =
                             swizzled_offset(lane_column(lane_index()) + j, byte);
                         store_shared(box + i * kChunkTokens * kSwizzledRowBytes + within_chunk,
                                      finished_pair<kOperands>(even, odd));
                       }
                     }
                   });
    }
  }

  NEEDLEFISH_DEVICE static void consume_part_of_k(const LinearArguments& args, Seat seat,
                                                  int warp) {
    const Tile tile = tile_at(args.grid, Work::first_tile());
    Split split;
    split.load_terms(args, tile);
    if (seat.strip < tile.width) {
      const auto [begin, end] = Work::records(args);
      Weights weights;
      weights.start(args, slab_channel(tile, seat) + lane_channel(lane_index()));
      Sum sums[kChunks] = {};
      Ring ring(uniform(shared_base()));
      multiply(sums, weights, ring, ceil_div(end - begin - seat.slice, kSlices), seat);
      Split::wait_for_inboxes();
      Split::send(sums, seat.strip * kStripSlabs + seat.slab, seat.slice);
    } else {
      Split::wait_for_inboxes();
    }
    split.add_and_store(args, tile, warp);
  }

  // Takes `stages` stages from the ring, and gives each back when its last wgmma has ended.
  NEEDLEFISH_DEVICE static void multiply(Sum (&sums)[kChunks], Weights& weights, Ring& ring,
                                         int stages, Seat seat) {
    constexpr bool kHasXScales = kOperands.token_terms == TokenTerms::kScaleForEachRecord;
    if constexpr (has_sparse_tiles(kTiling, kOperands)) {
      using Tiles =
          SparseTiles<kOperands, kTiling, tile_offset(kFormat, 0, kStepBytes), kXStepBytes>;
      Tiles::template multiply<kChunks>(sums, ring, stages, [&](const Ring& stage) -> SparseRecord {
        return {MatrixDescriptor::of_tile(stage.record(seat.strip, seat.slice), kFormat),
                x_of(stage, seat), place_of(stage, seat).patterns(0).bits};
      });
    } else if constexpr (kScaling == Scaling::kOnSums) {
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ring.advance()) {
        Products<kOperands> products[kChunks];
        start_record(products, weights, ring, seat, [] {});
        if constexpr (!kFormat.is_sparse) wgmma_wait<0>();
        pin(products);
        if constexpr (!kHasXScales) Ring::release(ring.empty());
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          add_product(sums[i], products[i], weights.sum_scales(),
                      token_scales<kOperands>(ring.x_tails(seat.slice), i));
        }
        if constexpr (kHasXScales) {
          __syncwarp();
          Ring::release(ring.empty());
        }
      }
    } else if constexpr (kFormat.is_sparse) {
      pin(sums);
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ring.advance()) {
        start_record(sums, weights, ring, seat, [] {});
        pin(sums);
        Ring::release(ring.empty());
      }
    } else {
      pin(sums);
      Barrier previous{};
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ring.advance()) {
        start_record(sums, weights, ring, seat, [&] {
          if (stage > 0) Ring::release(previous);
        });
        previous = ring.empty();
      }
      wgmma_wait<0>();
      pin(sums);
      if constexpr (!kSplitsK) Ring::release(previous);  // Only a next tile needs it.
    }
  }

  NEEDLEFISH_DEVICE static RecordPlace<kFormat> place_of(const Ring& ring, Seat seat) {
    const SharedAddress record = ring.record(seat.strip, seat.slice);
    return RecordPlace<kFormat>(record + seat.slab * slab_bytes(kFormat), record,
                                seat.slab * kSlabChannels);
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor x_of(const Ring& ring, Seat seat) {
    return MatrixDescriptor::of_box(ring.x_box(seat.slice, 0), Ring::kBoxRowBytes);
  }

  // Leaves the last batch of a dense record under way.
  template <class Callback>
  NEEDLEFISH_DEVICE static void start_record(Products<kOperands> (&sums)[kChunks], Weights& weights,
                                             const Ring& ring, Seat seat,
                                             Callback previous_record_ended) {
    const SharedAddress record = ring.record(seat.strip, seat.slice);
    const RecordPlace<kFormat> place = place_of(ring, seat);
    const MatrixDescriptor x = x_of(ring, seat);
    ring.wait_until_full();
    const auto patterns = place.patterns(0);
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatchSteps) {
      Choose<is_tile(kFormat.code), MatrixDescriptor, Fragment> a[kBatchSteps];
#pragma unroll
      for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
        if constexpr (is_tile(kFormat.code)) {
          weights.load_scales(place, step);
          a[i] = MatrixDescriptor::of_tile(record, kFormat) +
                 tile_offset(kFormat, 0, step * kStepBytes);
        } else {
          weights.load(place, step);
          a[i] = weights.decode(step);
          pin(a[i]);
        }
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
        wgmma<kOperands.x>(
            sums, a[i], patterns.of_step(step),
            x + (step / kBoxSteps * Ring::kBoxBytes + step % kBoxSteps * kXStepBytes),
            /*accumulates=*/kScaling != Scaling::kOnSums || step > 0);
      }
      wgmma_commit();
      if constexpr (kFormat.is_sparse) {
        wgmma_wait<0>();
        return hold_until_here(patterns.bits, ring.base());
      }
      wgmma_wait<1>();  // The batch before this one is done, and its fragments are free.
      if (first == 0) previous_record_ended();
    }
  }
};

}  // namespace needlefish::kernels
