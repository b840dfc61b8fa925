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
  static constexpr int kPasses = token_passes(kTiling, kOperands);
  static constexpr int kXStepBytes = step_x_bytes(kFormat);
  static constexpr int kBoxSteps = kSwizzledRowBytes / kXStepBytes;
  static constexpr bool kSplitsK = k_splits(kTiling) > 1;
  static constexpr bool kStagesOutput = stages_output(kTiling, kOperands);
  static_assert(kScaling != Scaling::kOnSums || kFormat.slots == 1);

  // Steps to a commit group. Beside the sums there must be room for three groups' fragments, or
  // ptxas serialises the wgmmas. A sparse record, or one of 8-bit x that must drain anyway, is one
  // group.
  static constexpr int kLookUpRegisters = 40;
  static constexpr int kSpareRegisters =
      spare_registers(kTiling, kOperands) - (looks_up_groups(kFormat) ? kLookUpRegisters : 0);
  static constexpr int kBatchSteps =
      kFormat.is_sparse || is_tile(kFormat.code) ||
              (kScaling == Scaling::kOnSums && bytes_of(kOperands.x) == 1)
          ? kSteps
          : smaller(kSteps / 2, kSpareRegisters >= 64 ? 4 : (kSpareRegisters >= 56 ? 2 : 1));

  using Weights = Decoder<kOperands, kScaling>;
  using Batch = Choose<is_tile(kFormat.code), MatrixDescriptor, Fragment>[kBatchSteps];
  using Sum = Sums<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;
  using Place = Placement<kOperands, kTiling>;
  using Staged = StagedOutput<kOperands, kTiling>;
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
    } else if constexpr (kOperands.is_grouped) {
      consume_for_experts(args, y_map, seat);
    } else {
      consume_tiles(args, y_map, seat);
    }
  }

 private:
  NEEDLEFISH_DEVICE static int slab_channel(int first_band, Seat seat) {
    return (first_band + seat.strip) * kStripChannels + seat.slab * kSlabChannels;
  }

  NEEDLEFISH_DEVICE static void consume_tiles(const LinearArguments& args, const TensorMap& y_map,
                                              Seat seat) {
    const Staged staged(seat.strip, seat.slab);
    Ring ring(uniform(shared_base()));
    for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
      const Place tile(args, Work::tile(args, index));
      if (seat.strip >= tile.width) break;  // Later tiles are no wider.
      consume_tile(args, y_map, tile, staged, ring, seat);
    }
    if constexpr (kStagesOutput) staged.finish();
  }

  NEEDLEFISH_DEVICE static void consume_for_experts(const LinearArguments& args,
                                                    const TensorMap& y_map, Seat seat) {
    static_assert(!kStagesOutput, "the copy engine cannot stop at the end of an expert's rows");
    Ring ring(uniform(shared_base()));
    for (;;) {
      ring.wait_until_full();
      auto words = load_shared<Words<kExpertTileBytes>>(ring.expert_tile());
#pragma unroll
      for (u32& word : words.word) word = uniform(word);
      const Place tile(args, bit_cast<ExpertTile>(words));
      if (tile.width == 0) {
        return zero_rows_from<kOperands, math_warps(kTiling) * kLanes>(args, tile.begin, blockIdx.x,
                                                                       gridDim.x);
      }
      if (seat.strip < tile.width) {
        consume_tile(args, y_map, tile, Staged(seat.strip, seat.slab), ring, seat);
      } else {
        pass_over(ring, args.strip_records);
      }
      __syncwarp();  // Or ptxas takes the ring to differ by lane, and copies it for each wgmma.
    }
  }

  NEEDLEFISH_DEVICE static void pass_over(Ring& ring, int stages) {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_full();
      Ring::release(ring.empty());
    }
  }

  NEEDLEFISH_DEVICE static void consume_tile(const LinearArguments& args, const TensorMap& y_map,
                                             const Place& tile, const Staged& staged, Ring& ring,
                                             Seat seat) {
    const Corner corner{tile.token, tile.end, slab_channel(tile.first_band, seat), tile.begin};
    const int channel = corner.channel + lane_channel(lane_index());
    ChannelTerms<kOperands, kScaling> terms;
    terms.load(args, channel, tile.expert);
    const Tokens tokens(seat.strip);
    tokens.template fetch<kWarpgroupThreads>(args, tile.token, threadIdx.x % kWarpgroupThreads);
    Weights weights;
    weights.start(args, channel, tile.expert);

    Sum sums[kChunks] = {};
    multiply(sums, weights, ring, args.strip_records, seat);

    terms.arrive();
    Tokens::finish_fetch();
    const auto values = [&](int i) { return terms.apply(sums[i], tokens.of_chunk(i)); };
    if constexpr (kStagesOutput) {  // Which begins and ends with a barrier.
      store_staged(staged, y_map, corner, seat, values);
    } else {
      if constexpr (!Tokens::kIsEmpty) sync_warpgroup(seat.strip);
      store_values<kOperands, kChunks>(args, corner, values);
      if constexpr (!Tokens::kIsEmpty) sync_warpgroup(seat.strip);
    }
  }

  template <class GetChunk>
  NEEDLEFISH_DEVICE static void store_staged(const Staged& staged, const TensorMap& y_map,
                                             Corner corner, Seat seat, GetChunk chunk) {
    constexpr int kBoxChunks = kTiling.staged_tokens / kChunkTokens;
    static_assert(kChunks % kBoxChunks == 0);
    const int channel = seat.slab * kSlabChannels + lane_channel(lane_index());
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
                         const u32 within_chunk =
                             Staged::offset_of(lane_column(lane_index()) + j, channel);
                         store_shared(box + i * kChunkTokens * Staged::kRowBytes + within_chunk,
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
      weights.start(args, slab_channel(tile.first_band, seat) + lane_channel(lane_index()),
                    /*expert=*/0);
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

  // Takes `stages` stages from the ring, and gives each back when its last wgmma has ended. Loops
  // count down: ptxas would load their bound again each time, and wait for it between two wgmmas.
  NEEDLEFISH_DEVICE static void multiply(Sum (&sums)[kChunks], Weights& weights, Ring& ring,
                                         int stages, Seat seat) {
    constexpr bool kHasXScales = kOperands.token_terms == TokenTerms::kScaleForEachRecord;
    if constexpr (has_sparse_tiles(kTiling, kOperands)) {
      constexpr int kAStep = is_foreign(kFormat) ? kStepBytes : tile_offset(kFormat, 0, kStepBytes);
      using Tiles = SparseTiles<kOperands, kTiling, kAStep, kXStepBytes>;
      Tiles::template multiply<kChunks>(sums, ring, stages, [&](const Ring& stage) -> SparseRecord {
        const SharedAddress record = stage.record(seat.strip, seat.slice);
        return {is_foreign(kFormat) ? MatrixDescriptor::of_box(record, kRowsBoxBytes)
                                    : MatrixDescriptor::of_tile(record, kFormat),
                x_of(stage, seat), place_of(stage, seat).patterns(0).bits};
      });
    } else if constexpr (kPasses > 1) {
#pragma unroll 1
      for (; stages > 0; --stages, ring.advance()) add_record_in_passes(sums, weights, ring, seat);
    } else if constexpr (kScaling == Scaling::kOnSums) {
      // This one counts up, which makes int4 to FP8 6% quicker on three strips.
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
          fence_for_copy_engine();  // No wgmma has waited for these loads.
          Ring::release(ring.empty());
        }
      }
    } else if constexpr (kFormat.is_sparse) {
      pin(sums);
#pragma unroll 1
      for (; stages > 0; --stages, ring.advance()) {
        start_record(sums, weights, ring, seat, [] {});
        pin(sums);
        Ring::release(ring.empty());
      }
    } else {
      pin(sums);
      Barrier previous{};
#pragma unroll 1
      for (bool is_first = true; stages > 0; is_first = false, --stages, ring.advance()) {
        start_record(sums, weights, ring, seat, [&] {
          if (!is_first) Ring::release(previous);
        });
        previous = ring.empty();
      }
      wgmma_wait<0>();
      pin(sums);
      if constexpr (!kSplitsK) Ring::release(previous);  // Only a next tile needs it.
    }
    trade_channels<kFormat>(sums);
  }

  NEEDLEFISH_DEVICE static RecordPlace<kFormat> place_of(const Ring& ring, Seat seat) {
    const SharedAddress record = ring.record(seat.strip, seat.slice);
    return RecordPlace<kFormat>(record + seat.slab * slab_bytes(kFormat), record,
                                seat.slab * kSlabChannels);
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor x_of(const Ring& ring, Seat seat) {
    return MatrixDescriptor::of_box(ring.x_box(seat.slice, 0), Ring::kBoxRowBytes);
  }

  // The A operands of the steps from `first` on.
  NEEDLEFISH_DEVICE static void decode_batch(Batch& a, int first, Weights& weights,
                                             SharedAddress record,
                                             const RecordPlace<kFormat>& place) {
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      if constexpr (is_tile(kFormat.code)) {
        weights.load_scales(place, step);
        a[i] =
            MatrixDescriptor::of_tile(record, kFormat) + tile_offset(kFormat, 0, step * kStepBytes);
      } else {
        weights.load(place, step);
        a[i] = weights.decode(step);
        pin(a[i]);
      }
    }
  }

  template <int kCount, class Patterns>
  NEEDLEFISH_DEVICE static void start_batch(Products<kOperands> (&sums)[kCount], const Batch& a,
                                            int first, const Patterns& patterns,
                                            MatrixDescriptor x) {
    wgmma_fence();
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      wgmma<kOperands.x>(sums, a[i], patterns.of_step(step),
                         x + (step / kBoxSteps * Ring::kBoxBytes + step % kBoxSteps * kXStepBytes),
                         /*accumulates=*/kScaling != Scaling::kOnSums || step > 0);
    }
    wgmma_commit();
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
      Batch a;
      decode_batch(a, first, weights, record, place);
      start_batch(sums, a, first, patterns, x);
      if constexpr (kFormat.is_sparse) {
        wgmma_wait<0>();
        return hold_until_here(patterns.bits, ring.base());
      }
      wgmma_wait<1>();  // The batch before this one is done, and its fragments are free.
      if (first == 0) previous_record_ended();
    }
  }

  // Decodes a record once, and multiplies it by one part of the tokens after another.
  NEEDLEFISH_DEVICE static void add_record_in_passes(Sum (&sums)[kChunks], Weights& weights,
                                                     const Ring& ring, Seat seat) {
    static_assert(kBatchSteps == kSteps);
    constexpr int kPassChunks = kChunks / kPasses;
    const RecordPlace<kFormat> place = place_of(ring, seat);
    ring.wait_until_full();
    Batch a;
    decode_batch(a, 0, weights, ring.record(seat.strip, seat.slice), place);
#pragma unroll
    for (int first = 0; first < kChunks; first += kPassChunks) {
      Chunk products[kPassChunks];
      start_batch(products, a, 0, place.patterns(0),
                  x_of(ring, seat) + first * kChunkTokens * Ring::kBoxRowBytes);
      wgmma_wait<0>();
      pin(products);
      if (first + kPassChunks == kChunks) Ring::release(ring.empty());
#pragma unroll
      for (int i = 0; i < kPassChunks; ++i)
        add_product(sums[first + i], products[i], weights.sum_scales(), {1, 1});
      pin(sums);  // Or both passes' products would be held at once.
    }
  }
};

}  // namespace needlefish::kernels
