// The wgmma loop's consumer with the operands swapped: x is A, and a warpgroup owns 64 tokens of
// all the tile's strips. It is for a compressed x, since only A can be sparse, and for x with a
// scale for each record. A lane then needs two of those, and not one for each column, whose loads
// would take shared memory from the tensor cores.
//
// Columns are the rows of the weights' tile. So chunk 2s has the even channels of slab s and the
// next chunk the odd ones, and in the two a lane has four adjacent channels of two tokens.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sparse_tiles.cuh"
#include "kernels/stage_producer.cuh"
#include "kernels/staged_output.cuh"
#include "kernels/terms.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class TokenConsumer {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr Element kScaleType = kFormat.scale;
  static constexpr bool kIsSparse = compresses_x(kTiling, kOperands);
  static constexpr int kWidth = kTiling.width;
  static constexpr int kStripChunks = 2 * kStripSlabs;
  static_assert(kFormat.code == Code::kFp8Tile && !kFormat.is_sparse && is_persistent(kTiling) &&
                kWidth > 1);
  static_assert(kIsSparse ? kScaleType == Element::kNone
                          : kOperands.token_terms == TokenTerms::kScaleForEachRecord);
  static_assert(channel_pairs(kTiling) <= kWarpgroupThreads, "a thread loads the terms of a pair");

  using Ring = StageRing<kOperands, kTiling>;
  using Work = BlockWork<kTiling>;
  using Terms = ChannelTerms<kOperands, Scaling::kOnSums>;
  using TileSums = Chunk[kWidth * kStripChunks];

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMap& y_map, int warp) {
    const int warpgroup = warp / 4;
    const int thread = threadIdx.x % kWarpgroupThreads;
    const StagedOutput<kOperands, kTiling> staged(warpgroup, warp % 4);
    Ring ring(uniform(shared_base()));
    for (int index = Work::first_tile(); index < args.grid.tiles; index += Work::tile_step()) {
      const Tile tile = Work::tile(args, index);
      const int token = tile.token_tile * kTiling.tokens + warpgroup * kWarpgroupRows;
      const int channel = tile.first_band * kStripChannels;
      const bool has_pair = 2 * thread < tile.width * kStripChannels;
      Terms terms;
      if (has_pair) terms.load(args, channel + 2 * thread);

      TokenPair tokens;
      if constexpr (kIsSparse) {
        const auto scale = [&](int row) { return args.x_scales[min(token + row, args.m - 1)]; };
        tokens.scales = {scale(lane_token()), scale(lane_token() + 8)};
      }

      TileSums sums = {};
      if (tile.width == kWidth) {
        multiply<kWidth>(sums, ring, args.strip_records, warpgroup, args.m - token);
      } else {  // Strips that are absent make sums that are never stored.
        multiply<kWidth - 1>(sums, ring, args.strip_records, warpgroup, args.m - token);
      }

      terms.arrive();
      if (has_pair) terms.write(channel_table(2 * thread));
      if constexpr (!stages_output(kTiling, kOperands)) sync_warpgroup(warpgroup);
#pragma unroll
      for (int strip = 0; strip < kWidth; ++strip) {
        if (strip >= tile.width) break;
        const int corner = channel + strip * kStripChannels;
        if constexpr (stages_output(kTiling, kOperands)) {
          staged.store(y_map, token, corner, [&](SharedAddress box) {
            finish_strip(sums, strip, tokens, [&](int row, int column, uint2 four) {
              const SharedAddress place = box + staged.offset_of(row, column);
              if constexpr (is_gated(kOperands)) {
                store_shared(place, four.x | four.y << 16);
              } else {
                store_shared(place, four);
              }
            });
          });
        } else {
          finish_strip(sums, strip, tokens, [&](int row, int column, uint2 four) {
            store_four(args, token + row, corner + column, four);
          });
        }
      }
      if constexpr (!stages_output(kTiling, kOperands)) sync_warpgroup(warpgroup);
    }
    if constexpr (stages_output(kTiling, kOperands)) staged.finish();
  }

 private:
  // Within the warpgroup's; the other is 8 on.
  NEEDLEFISH_DEVICE static int lane_token() {
    return threadIdx.x % kWarpgroupThreads / kLanes * 16 + lane_index() / 4;
  }

  // The first of four, within the strip.
  NEEDLEFISH_DEVICE static int lane_channels(int slab) {
    return slab * kSlabChannels + 2 * lane_column(lane_index());
  }

  NEEDLEFISH_DEVICE static SharedAddress channel_table(int channel) {
    constexpr int kOffset = plan_shared(kTiling, kOperands).channel_table;
    const int pair = threadIdx.x / kWarpgroupThreads * channel_pairs(kTiling) + channel / 2;
    return shared_base() + kOffset + pair * kChannelPairBytes;
  }

  // Of a channel and the next.
  NEEDLEFISH_DEVICE static float2 weight_scales(const Ring& ring, int strip, int channel) {
    if constexpr (kScaleType == Element::kNone) {
      return {1, 1};
    } else {
      constexpr int kBytes = bytes_of(kScaleType);
      const SharedBytes place{ring.tail(strip) + channel * kBytes};
      return normal_scales(Stored<kScaleType>{place.load<2 * kBytes>(0)});
    }
  }

  template <int kStrips>
  NEEDLEFISH_DEVICE static void multiply(TileSums& sums, Ring& ring, int records, int warpgroup,
                                         int rows) {
    constexpr int kChunks = kStrips * kStripChunks;
    if constexpr (kIsSparse) {
      using Tiles =
          SparseTiles<kOperands, kTiling, kStepBytes, tile_offset(kFormat, 0, 2 * kStepBytes)>;
      const bool has_row = lane_token() + lane_index() % 2 * 8 < rows;
      const auto patterns_at = [&](SharedAddress word) -> u32 {  // Which must be valid in any row.
        const u32 bits = load_shared<u32>(word);
        return has_row ? bits : quad_pattern(0, 1) * 0x11111111;
      };
      Tiles::template multiply<kChunks>(
          sums, ring, records, [&](const Ring& stage) -> SparseRecord {
            // A token's quads are in order, and lanes share them out as pattern_place() has it.
            const SharedAddress word =
                x_tail(stage, warpgroup, lane_index() % 2) + lane_index() % 4 / 2 * 4;
            return {x_of(stage, warpgroup),
                    MatrixDescriptor::of_tile(stage.codes(0), kFormat),
                    {patterns_at(word), patterns_at(word + 8)}};
          });
    } else {
#pragma unroll 1
      for (; records > 0; --records, ring.advance())
        add_scaled_record<kStrips>(sums, ring, warpgroup);
    }
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor x_of(const Ring& ring, int warpgroup) {
    const SharedAddress rows = ring.x_box(0, 0) + warpgroup * kWarpgroupRows * Ring::kBoxRowBytes;
    return MatrixDescriptor::of_box(rows, Ring::kBoxRowBytes);
  }

  // Of the lane's first or second token.
  NEEDLEFISH_DEVICE static SharedAddress x_tail(const Ring& ring, int warpgroup, int token) {
    return ring.x_tails(0) + (warpgroup * kWarpgroupRows + lane_token() + 8 * token) *
                                 x_tail_bytes(kTiling, kOperands);
  }

  template <int kStrips>
  NEEDLEFISH_DEVICE static void add_scaled_record(TileSums& sums, const Ring& ring, int warpgroup) {
    constexpr int kChunks = kStrips * kStripChunks;
    const auto x = x_of(ring, warpgroup);
    const auto weights = MatrixDescriptor::of_tile(ring.codes(0), kFormat);
    Chunk products[kChunks];
    ring.wait_until_full();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < record_steps(kFormat); ++step) {
      wgmma<kOperands.x>(products, x + step * kStepBytes, Dense{},
                         weights + tile_offset(kFormat, 0, step * kStepBytes),
                         /*accumulates=*/step > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();  // Waits for nothing, but keeps the loads below from delaying a wgmma.

    float strip_scales[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      strip_scales[strip] = weight_scales(ring, strip, 0).x;
    const u32 uneven = uneven_strips<kStrips>(ring);
    const float2 tokens{load_shared<float>(x_tail(ring, warpgroup, 0)),
                        load_shared<float>(x_tail(ring, warpgroup, 1))};

    wgmma_wait<0>();
    pin(products);
    if (uneven != 0) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        // Strip by strip, since which of them share a tile depends on M, and bits must not.
        if ((uneven >> 8 * strip & 0xff) == 0) continue;
        scale_columns(products + strip * kStripChunks, ring, strip);
        strip_scales[strip] = 1;
      }
    }
    Ring::release(ring.empty());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const float scale = strip_scales[i / kStripChunks];
      add_product(sums[i], products[i], tokens, {scale, scale});
    }
  }

  // In block formats a strip has one scale. But a weight is used as stored, so that is checked, by
  // 8 lanes for each strip. A strip's byte of the result is zero if its scales are all the same.
  template <int kStrips>
  NEEDLEFISH_DEVICE static u32 uneven_strips(const Ring& ring) {
    if constexpr (kScaleType == Element::kNone) {
      return 0;
    } else {
      constexpr int kBytes = bytes_of(kScaleType);
      constexpr int kLaneBytes = smaller(8 * kBytes, kLoadBytes);
      constexpr u32 kRepeatFirst = kBytes == 4 ? 0x3210 : (kBytes == 2 ? 0x1010 : 0);
      const SharedBytes scales{ring.tail(min(lane_index() / 8, kStrips - 1))};
      const u32 first = permute_bytes(scales.load<4>(0).word[0], kRepeatFirst);
      u32 differences = 0;
#pragma unroll
      for (int offset = 0; offset < kStripChannels * kBytes; offset += 8 * kLaneBytes) {
        const auto own = (scales + lane_index() % 8 * kLaneBytes).load<kLaneBytes>(offset);
#pragma unroll
        for (const u32 word : own.word) differences |= word ^ first;
      }
      return __ballot_sync(~0u, differences != 0);
    }
  }

  NEEDLEFISH_DEVICE static void scale_columns(Chunk* products, const Ring& ring, int strip) {
#pragma unroll
    for (int i = 0; i < kStripChunks; i += 2) {
      const float2 first = weight_scales(ring, strip, lane_channels(i / 2));
      const float2 second = weight_scales(ring, strip, lane_channels(i / 2) + 2);
      const auto scale = [](Chunk& chunk, float left, float right) {
        chunk = {chunk.x * left, chunk.y * right, chunk.z * left, chunk.w * right};
      };
      scale(products[i], first.x, second.x);
      scale(products[i + 1], first.y, second.y);
    }
  }

  // Calls store(token, channel, two finished pairs), counting from the corner of the warpgroup's
  // strip.
  template <class Store>
  NEEDLEFISH_DEVICE static void finish_strip(const TileSums& sums, int strip, TokenPair tokens,
                                             Store store) {
#pragma unroll
    for (int slab = 0; slab < kStripSlabs; ++slab) {
      const int channel = lane_channels(slab);
      const auto finish = [&](int pair, float2 even, float2 odd) -> uint2 {  // Of both tokens.
        Terms terms;
        terms.read(channel_table(strip * kStripChannels + channel + 2 * pair));
        const Chunk values = terms.apply({even.x, even.y, odd.x, odd.y}, tokens);
        return {finished_pair<kOperands>(values.x, values.z),
                finished_pair<kOperands>(values.y, values.w)};
      };
      const Chunk even = sums[strip * kStripChunks + 2 * slab];
      const Chunk odd = sums[strip * kStripChunks + 2 * slab + 1];
      const uint2 first = finish(0, {even.x, even.z}, {odd.x, odd.z});
      const uint2 second = finish(1, {even.y, even.w}, {odd.y, odd.w});
      store(lane_token(), channel, uint2{first.x, second.x});
      store(lane_token() + 8, channel, uint2{first.y, second.y});
    }
  }

  NEEDLEFISH_DEVICE static void store_four(const LinearArguments& args, int token, int channel,
                                           uint2 four) {
    if (token >= args.m) return;
    u16* const output = output_at<kOperands>(args, token, channel);
    store_pair<kOperands>(output, four.x, channel < args.n, channel + 1 < args.n);
    store_pair<kOperands>(output + output_column(kOperands, 2), four.y, channel + 2 < args.n,
                          channel + 3 < args.n);
  }
};

}  // namespace needlefish::kernels
