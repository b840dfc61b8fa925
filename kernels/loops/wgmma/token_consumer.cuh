// The wgmma loop's consumer with the operands swapped: x is A, and a warpgroup owns 64 tokens of
// all the tile's strips. It takes tiles in turn, has TokenProduct multiply each, and stores it.
//
// A compressed x needs this form, since only A can be sparse. So does x with a scale for each
// record: a lane then loads two scales, and not one for each column, which would take shared
// memory's bandwidth from the tensor cores.
#pragma once

#include "kernels/epilogue/parameters.cuh"
#include "kernels/epilogue/quantized_output.cuh"
#include "kernels/epilogue/staged_output.cuh"
#include "kernels/epilogue/store.cuh"
#include "kernels/loops/wgmma/stage_producer.cuh"
#include "kernels/loops/wgmma/token_product.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class TokenConsumer {
  static constexpr bool kStagesOutput = stages_output(kTiling, kOperands);
  static constexpr int kWarpTokens = staged_box_tokens(kTiling);
  static_assert(is_persistent(kTiling));
  static_assert(channel_pairs(kTiling) <= kWarpgroupThreads,
                "a thread loads the parameters of a pair");

  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kOperands, kTiling>;
  using Coordinates = TileCoordinates<kOperands, kTiling>;
  using Parameters = ChannelParameters<kOperands, Scaling::kOnAccumulators>;
  using Product = TokenProduct<kOperands, kTiling>;
  using TileAccumulators = typename Product::TileAccumulators;

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMap& y_map, int warp) {
    Ring ring(uniform(shared_base()));
    const bool has_block_scales = Product::has_block_scales(args);
    if constexpr (kOperands.is_grouped) {
      for_each_expert_tile(args, ring, [&](const Coordinates& tile) {
        consume_tile(args, y_map, tile, ring, warp, has_block_scales);
      });
    } else {
      for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
        consume_tile(args, y_map, Coordinates(args, Work::tile(args, index)), ring, warp,
                     has_block_scales);
      }
    }
    if constexpr (kStagesOutput) wait_for_box_reads();
  }

 private:
  NEEDLEFISH_DEVICE static void consume_tile(const LinearArguments& args, const TensorMap& y_map,
                                             const Coordinates& tile, Ring& ring, int warp,
                                             bool has_block_scales) {
    const int warpgroup = warp / 4;
    const int token = tile.token + warpgroup * kWarpgroupRows;
    // Blocks find each other's weights in L2 only while they keep in step. A warpgroup with no rows
    // of an expert therefore multiplies all the same, so that every tile takes as long.
    const bool is_idle = token >= tile.end || token + kWarpgroupRows <= tile.begin;
    if (is_idle && !(kOperands.is_grouped && args.rereads_weights)) {
      return ring.pass_over(args.strip_records);
    }

    // Start loading what the epilogue needs. Each thread takes one pair of channels.
    const int channel = 2 * (threadIdx.x % kWarpgroupThreads);
    const bool has_pair = channel < tile.width * kStripChannels;
    Parameters parameters;
    if (has_pair) parameters.load(args, tile.first_band * kStripChannels + channel, tile.expert);
    TokenPair tokens;
    if constexpr (kOperands.token_parameters == TokenParameters::kScale) {
      const auto scale = [&](int row) { return args.x_scales[min(token + row, args.m - 1)]; };
      tokens.scales = {scale(lane_token()), scale(lane_token() + 8)};
    }

    TileAccumulators accumulators;
    Product(warpgroup, args.m - token, has_block_scales)
        .multiply(accumulators, ring, args.strip_records, tile.width);

    // Share the channels' parameters, once all four warps have finished with the previous tile's.
    parameters.arrive();
    sync_warpgroup(warpgroup);
    if (has_pair) parameters.write(channel_table(channel));
    sync_warpgroup(warpgroup);

    // TMA stops at the end of y, but not at the ends of an expert's rows.
    const int warp_token = tile.token + warp * kWarpTokens;
    const bool owns_box = warp_token >= tile.begin && warp_token + kWarpTokens <= tile.end;
    if constexpr (kOperands.quantizes_y) {
      store_quantized(args, tile, accumulators, tokens, warp);
    } else if (kStagesOutput && (!kOperands.is_grouped || owns_box)) {
      store_staged(args, y_map, tile, accumulators, tokens, warp);
    } else {
      store_directly(args, tile, accumulators, tokens, warp_token);
    }
  }

  NEEDLEFISH_DEVICE static void store_staged(const LinearArguments& args, const TensorMap& y_map,
                                             const Coordinates& tile,
                                             const TileAccumulators& accumulators, TokenPair tokens,
                                             int warp) {
    const WarpStagedOutput<kOperands, kTiling> staged(warp);
#pragma unroll
    for (int strip = 0; strip < kTiling.width; ++strip) {
      if (strip >= tile.width) break;
      const auto fill = [&](SharedAddress box) {
        finish_strip(args, tile, accumulators, strip, tokens, [&](int second, int slab, auto four) {
          using Box = StagedOutput<kOperands, kTiling>;
          store_shared(box + Box::offset_of(warp_row(second), lane_channels(slab)), four);
        });
      };
      staged.store(y_map, strip, tile.token + warp * kWarpTokens,
                   (tile.first_band + strip) * kStripChannels, fill);
    }
  }

  NEEDLEFISH_DEVICE static void store_directly(const LinearArguments& args, const Coordinates& tile,
                                               const TileAccumulators& accumulators,
                                               TokenPair tokens, int warp_token) {
#pragma unroll
    for (int strip = 0; strip < kTiling.width; ++strip) {
      if (strip >= tile.width) break;
      finish_strip(args, tile, accumulators, strip, tokens, [&](int second, int slab, auto four) {
        const int token = warp_token + warp_row(second);
        const int origin = tile.first_band * kStripChannels;
        const int within = strip * kStripChannels + lane_channels(slab);
        u16* const output =
            output_at<kOperands>(args, token, origin) + output_column(kOperands, within);
        const bool has_row = token >= tile.begin && token < tile.end;
        store_four(output, four, has_row ? args.n - origin - within : 0);
      });
    }
  }

  NEEDLEFISH_DEVICE static void store_quantized(const LinearArguments& args,
                                                const Coordinates& tile,
                                                const TileAccumulators& accumulators,
                                                TokenPair tokens, int warp) {
    static_assert(can_quantize_y(kTiling, kOperands) && kStagesOutput);
    QuantizedOutput<kOperands.y> output;
#pragma unroll
    for (int strip = 0; strip < kTiling.width; ++strip) {
      finish_strip(args, tile, accumulators, strip, tokens, [&](int second, int slab, u32 two) {
        output.values[second][strip * kStripSlabs + slab] = {two};
      });
    }
    output.store(
        args,
        {tile.token + warp * kWarpTokens, tile.end, tile.first_band * kStripChannels, tile.begin},
        WarpStagedOutput<kOperands, kTiling>(warp).first_box());
  }

  // This stores the outputs of four channels, or of `channels` if those are fewer.
  template <class Four>
  NEEDLEFISH_DEVICE static void store_four(u16* output, Four four, int channels) {
    if constexpr (kOperands.y_alignment == 16) {
      store_if(channels > 0, reinterpret_cast<Four*>(output), four);
    } else if constexpr (is_gated(kOperands)) {
      store_if(channels > 0, output, four);
      store_if(channels > 2, output + 1, four >> 16);
    } else {
      store_pair<kOperands>(output, four.x, channels > 0, channels > 1);
      store_pair<kOperands>(output + 2, four.y, channels > 2, channels > 3);
    }
  }

  // The result is the row of the lane's first or second token, among its warp's 16.
  NEEDLEFISH_DEVICE static int warp_row(int second) { return lane_index() / 4 + 8 * second; }

  // The callback is store(first or second token, slab, the outputs of the lane's four channels).
  template <class Store>
  NEEDLEFISH_DEVICE static void finish_strip(const LinearArguments& args, const Coordinates& tile,
                                             const TileAccumulators& accumulators, int strip,
                                             TokenPair tokens, Store store) {
    const int token = tile.token + threadIdx.x / kLanes * kWarpTokens + warp_row(0);
    const int origin = (tile.first_band + strip) * kStripChannels;
    // No load from shared memory can pass a store, so all of the strip's loads come first.
    Parameters parameters[kStripSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kStripSlabs; ++i) {
      const int channel = strip * kStripChannels + lane_channels(i / 2) + i % 2 * 2;
      parameters[i / 2][i % 2].read(channel_table(channel));
    }
#pragma unroll
    for (int slab = 0; slab < kStripSlabs; ++slab) {
      const int channel = lane_channels(slab);
      const auto finish = [&](int pair, float2 even, float2 odd) -> uint2 {
        // The result has one word for each token.
        const Chunk values = parameters[slab][pair].apply({even.x, even.y, odd.x, odd.y}, tokens);
        const Residual<kOperands> residual(args, token, origin + channel + 2 * pair);
        return {finished_pair<kOperands>(values.x, values.z, residual.of_row(0)),
                finished_pair<kOperands>(values.y, values.w, residual.of_row(8))};
      };
      const auto joined = [](u32 first, u32 second) {
        if constexpr (is_gated(kOperands)) {
          return first | second << 16;
        } else {
          return uint2{first, second};
        }
      };
      const Chunk even = accumulators[strip * kStripChunks + 2 * slab];
      const Chunk odd = accumulators[strip * kStripChunks + 2 * slab + 1];
      const uint2 first = finish(0, {even.x, even.z}, {odd.x, odd.z});
      const uint2 second = finish(1, {even.y, even.w}, {odd.y, odd.w});
      store(0, slab, joined(first.x, second.x));
      store(1, slab, joined(first.y, second.y));
    }
  }

  NEEDLEFISH_DEVICE static SharedAddress channel_table(int channel) {
    constexpr int kOffset = plan_shared(kTiling, kOperands).channel_table;
    const int pair = threadIdx.x / kWarpgroupThreads * channel_pairs(kTiling) + channel / 2;
    return shared_base() + kOffset + pair * kChannelPairBytes;
  }
};

}  // namespace needlefish::kernels
