// The usual consumer of the wgmma loop: weights are A, and a warpgroup owns one strip of the tile
// and one slice of each stage. It takes tiles in turn, has StripProduct multiply each, and stores
// it.
#pragma once

#include "kernels/epilogue/split_k_reduction.cuh"
#include "kernels/epilogue/staged_output.cuh"
#include "kernels/loops/wgmma/stage_producer.cuh"
#include "kernels/loops/wgmma/strip_product.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class StripConsumer {
  static constexpr Scaling kScaling = scaling_of(kTiling, kOperands);
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kChunks = kTiling.tokens / kChunkTokens;
  static constexpr bool kSplitsK = k_splits(kTiling) > 1;
  static constexpr bool kStagesOutput = stages_output(kTiling, kOperands);

  using Weights = Decoder<kOperands, kScaling>;
  using Sum = Sums<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;
  using Place = Placement<kOperands, kTiling>;
  using Staged = StagedOutput<kOperands, kTiling>;
  using Split = SplitSum<kOperands, kTiling>;
  using Tokens = TokenTable<kOperands, kTiling>;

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
    for_each_expert_tile(args, ring, [&](const Place& tile) {
      if (seat.strip < tile.width) {
        consume_tile(args, y_map, tile, Staged(seat.strip, seat.slab), ring, seat);
      } else {
        ring.pass_over(args.strip_records);
      }
    });
  }

  NEEDLEFISH_DEVICE static void consume_tile(const LinearArguments& args, const TensorMap& y_map,
                                             const Place& tile, const Staged& staged, Ring& ring,
                                             Seat seat) {
    const Corner corner{tile.token, tile.end, slab_channel(tile.first_band, seat), tile.begin};
    const int channel = corner.channel + lane_channel(lane_index());
    ChannelTerms<kOperands, kScaling> terms;
    // A loop with two roads has no registers to spare for the epilogue's terms.
    constexpr bool kHoldsTerms = kScaling != Scaling::kByStrip;
    if constexpr (kHoldsTerms) {
      terms.load(args, channel, tile.expert);
    } else {
      terms.prefetch(args, channel, tile.expert);
    }
    const Tokens tokens(seat.strip);
    tokens.template fetch<kWarpgroupThreads>(args, tile.token, threadIdx.x % kWarpgroupThreads);
    Weights weights;
    weights.start(args, channel, tile.expert);

    Sum sums[kChunks] = {};
    multiply(sums, weights, ring, args.strip_records, seat);

    if constexpr (!kHoldsTerms) terms.load(args, channel, tile.expert);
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

  NEEDLEFISH_DEVICE static void multiply(Sum (&sums)[kChunks], Weights& weights, Ring& ring,
                                         int stages, Seat seat) {
    if constexpr (kScaling != Scaling::kByStrip) {
      StripProduct<kOperands, kTiling, kScaling>::multiply(sums, weights, ring, stages, seat);
      Source<kOperands>::order_channels(sums);
    } else if (weights.folds()) {
      ChunkOf<int> whole[kChunks] = {};
      StripProduct<kOperands, kTiling, Scaling::kInWeights>::multiply(whole, weights.folding, ring,
                                                                      stages, seat);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) sums[i] = to_floats(whole[i]);
    } else {
      StripProduct<kOperands, kTiling, Scaling::kOnSums>::multiply(sums, weights.exact, ring,
                                                                   stages, seat);
    }
  }
};

}  // namespace needlefish::kernels
