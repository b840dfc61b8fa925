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
  using Accumulator = AccumulatorChunk<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kOperands, kTiling>;
  using Coordinates = TileCoordinates<kOperands, kTiling>;
  using Staged = StagedOutput<kOperands, kTiling>;
  using Reduction = SplitKReduction<kOperands, kTiling>;
  using Shared = SharedStrip<kOperands, kTiling>;
  using Tokens = TokenTable<kOperands, kTiling>;

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMap& y_map, int warp) {
    const WarpPosition position{warp / kStripSlabs / kSlices, warp / kStripSlabs % kSlices,
                                warp % kStripSlabs};
    if constexpr (kSplitsK) {
      consume_part_of_k(args, position, warp);
    } else if constexpr (kTiling.shares_strip) {
      consume_half_of_tile(args, y_map, position);
    } else if constexpr (kOperands.is_grouped) {
      consume_for_experts(args, y_map, position);
    } else {
      consume_tiles(args, y_map, position);
    }
  }

 private:
  NEEDLEFISH_DEVICE static int slab_channel(int first_band, WarpPosition position) {
    return (first_band + position.strip) * kStripChannels + position.slab * kSlabChannels;
  }

  NEEDLEFISH_DEVICE static void consume_tiles(const LinearArguments& args, const TensorMap& y_map,
                                              WarpPosition position) {
    const Staged staged(position.strip, position.slab);
    Ring ring(uniform(shared_base()));
    for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
      const Coordinates tile(args, Work::tile(args, index));
      // Later tiles are no wider, so this warp has finished.
      if (position.strip >= tile.width) break;
      consume_tile(args, y_map, tile, staged, ring, position);
    }
    if constexpr (kStagesOutput) staged.finish();
  }

  NEEDLEFISH_DEVICE static void consume_half_of_tile(const LinearArguments& args,
                                                     const TensorMap& y_map,
                                                     WarpPosition position) {
    static_assert(!kStagesOutput && can_share_strip(kTiling, kOperands));
    const Coordinates tile(args, Work::tile(args, Work::first_tile()));
    const Staged staged(position.strip, position.slab);
    Ring ring(uniform(shared_base()));
    if (position.strip == tile.shared_strip) {
      consume_tile</*kIsShared=*/true>(args, y_map, tile, staged, ring, position);
    } else if (position.strip < tile.width) {
      consume_tile(args, y_map, tile, staged, ring, position);
    }
  }

  NEEDLEFISH_DEVICE static void consume_for_experts(const LinearArguments& args,
                                                    const TensorMap& y_map, WarpPosition position) {
    static_assert(!kStagesOutput, "TMA cannot stop at the end of an expert's rows");
    Ring ring(uniform(shared_base()));
    for_each_expert_tile(args, ring, [&](const Coordinates& tile) {
      if (position.strip < tile.width) {
        consume_tile(args, y_map, tile, Staged(position.strip, position.slab), ring, position);
      } else {
        ring.pass_over(args.strip_records);
      }
    });
  }

  template <bool kIsShared = false>
  NEEDLEFISH_DEVICE static void consume_tile(const LinearArguments& args, const TensorMap& y_map,
                                             const Coordinates& tile, const Staged& staged,
                                             Ring& ring, WarpPosition position) {
    constexpr int kStoredChunks = kIsShared ? Shared::kKeptChunks : kChunks;
    const OutputOrigin origin{tile.token + (kIsShared ? Shared::first_kept_token() : 0), tile.end,
                              slab_channel(tile.first_band, position), tile.begin};
    const int channel = origin.channel + lane_channel(lane_index());
    ChannelParameters<kOperands, kScaling> parameters;
    // A loop with two roads has no registers to spare for the epilogue's parameters.
    constexpr bool kHoldsParameters = kScaling != Scaling::kByStrip;
    if constexpr (kHoldsParameters) {
      parameters.load(args, channel, tile.expert);
    } else {
      parameters.prefetch(args, channel, tile.expert);
    }
    const Tokens tokens(position.strip);
    tokens.template fetch<kWarpgroupThreads>(args, origin.token, threadIdx.x % kWarpgroupThreads);
    Weights weights;
    weights.start(args, channel, tile.expert);

    Accumulator accumulators[kChunks] = {};
    if constexpr (kIsShared) {
      multiply_shared(accumulators, weights, ring, args.strip_records, position);
    } else {
      ring.turns.start(position.strip, tile.width);
      multiply(accumulators, weights, ring, args.strip_records, position);
      ring.turns.finish();
    }

    if constexpr (!kHoldsParameters) parameters.load(args, channel, tile.expert);
    parameters.arrive();
    Tokens::finish_fetch();
    const auto values = [&](int i) {
      return parameters.apply(accumulators[i], tokens.of_chunk(i));
    };
    if constexpr (kStagesOutput) {  // A staged store begins and ends with a barrier of its own.
      store_staged(args, staged, y_map, origin, position, values);
    } else {
      if constexpr (!Tokens::kIsEmpty) sync_warpgroup(position.strip);
      store_values<kOperands, kStoredChunks>(args, origin, values);
      if constexpr (!Tokens::kIsEmpty) sync_warpgroup(position.strip);
    }
  }

  template <class GetChunk>
  NEEDLEFISH_DEVICE static void store_staged(const LinearArguments& args, const Staged& staged,
                                             const TensorMap& y_map, OutputOrigin origin,
                                             WarpPosition position, GetChunk chunk) {
    constexpr int kBoxChunks = kTiling.staged_tokens / kChunkTokens;
    static_assert(kChunks % kBoxChunks == 0);
    const int channel = position.slab * kSlabChannels + lane_channel(lane_index());
    const Residual<kOperands> residual(args, origin.token + lane_column(lane_index()),
                                       origin.channel + lane_channel(lane_index()));
#pragma unroll
    for (int first = 0; first < kChunks; first += kBoxChunks) {
      const auto fill = [&](SharedAddress box) {
        // A chunk loads its tokens' scales from shared memory, and no such load can pass a store.
        Chunk values[kBoxChunks];
#pragma unroll
        for (int i = 0; i < kBoxChunks; ++i) values[i] = chunk(first + i);
#pragma unroll
        for (int row = 0; row < 2 * kBoxChunks; ++row) {
          const auto [even, odd] = token_of(values[row / 2], row % 2);
          const int chunk_token = row / 2 * kChunkTokens;
          const u32 within_chunk = Staged::offset_of(lane_column(lane_index()) + row % 2, channel);
          const u32 added = residual.of_row(first * kChunkTokens + chunk_token + row % 2);
          store_shared(box + chunk_token * Staged::kRowBytes + within_chunk,
                       finished_pair<kOperands>(even, odd, added));
        }
      };
      staged.store(y_map, origin.token + first * kChunkTokens,
                   origin.channel - position.slab * kSlabChannels, fill);
    }
  }

  NEEDLEFISH_DEVICE static void consume_part_of_k(const LinearArguments& args,
                                                  WarpPosition position, int warp) {
    const Tile tile = tile_at(args.grid, Work::first_tile());
    Reduction reduction;
    reduction.load_parameters(args, tile);
    if (position.strip < tile.width) {
      const auto [begin, end] = Work::records(args);
      Weights weights;
      weights.start(args, slab_channel(tile.first_band, position) + lane_channel(lane_index()),
                    /*expert=*/0);
      Accumulator accumulators[kChunks] = {};
      Ring ring(uniform(shared_base()));
      multiply(accumulators, weights, ring, ceil_div(end - begin - position.slice, kSlices),
               position);
      Reduction::wait_for_buffers();
      Reduction::send(accumulators, position.strip * kStripSlabs + position.slab, position.slice);
    } else {
      Reduction::wait_for_buffers();
    }
    reduction.add_and_store(args, tile, warp);
  }

  // This warpgroup has time to spare, so it drains each record, and frees its stage the sooner.
  NEEDLEFISH_DEVICE static void multiply_shared(Accumulator (&accumulators)[kChunks],
                                                Weights& weights, Ring& ring, int records,
                                                WarpPosition position) {
#pragma unroll 1
    for (int record = 0; record < records; ++record) {
      if (Shared::takes(record)) {
        multiply(accumulators, weights, ring, 1, position);
      } else {
        ring.pass_over(1);
      }
    }
    Shared::add_parts(accumulators, position.slab);
  }

  NEEDLEFISH_DEVICE static void multiply(Accumulator (&accumulators)[kChunks], Weights& weights,
                                         Ring& ring, int stages, WarpPosition position) {
    if constexpr (kScaling != Scaling::kByStrip) {
      StripProduct<kOperands, kTiling, kScaling>::multiply(accumulators, weights, ring, stages,
                                                           position);
      Source<kOperands>::order_channels(accumulators);
    } else if (weights.folds()) {
      ChunkOf<int> whole[kChunks] = {};
      StripProduct<kOperands, kTiling, Scaling::kInWeights>::multiply(whole, weights.folding, ring,
                                                                      stages, position);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) accumulators[i] = to_floats(whole[i]);
    } else {
      StripProduct<kOperands, kTiling, Scaling::kOnAccumulators>::multiply(
          accumulators, weights.exact, ring, stages, position);
    }
  }
};

}  // namespace needlefish::kernels
