// The loop over K of a warpgroup whose A operand is 64 tokens of x, and whose B is the FP8 weights
// of all the tile's strips.
//
// The accumulators' columns follow the order of the stored channels. Chunk 2s therefore has the
// even channels of slab s, and the next chunk the odd ones. In those two chunks, a lane has four
// adjacent channels of two tokens.
#pragma once

#include "kernels/loops/wgmma/sparse_product.cuh"
#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

inline constexpr int kStripChunks = 2 * kStripSlabs;

// A lane's first token is this one of its warpgroup's 64. Its second is 8 further on.
NEEDLEFISH_DEVICE int lane_token() {
  return threadIdx.x % kWarpgroupThreads / kLanes * 16 + lane_index() / 4;
}

// The result is the first of a lane's four channels in a slab, counted within the strip.
NEEDLEFISH_DEVICE int lane_channels(int slab) {
  return slab * kSlabChannels + 2 * lane_column(lane_index());
}

template <Operands kOperands, Tiling kTiling>
class TokenProduct {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr Element kScaleType = kFormat.scale;
  static constexpr bool kIsSparse = compresses_x(kTiling, kOperands);
  static constexpr bool kHasXScales =
      kOperands.token_parameters == TokenParameters::kScaleForEachRecord;
  static constexpr int kSteps = record_steps(kFormat);
  static constexpr int kWidth = kTiling.width;
  static_assert(kFormat.code == Code::kFp8Direct && !kFormat.is_sparse);
  static_assert(kHasXScales ? !kIsSparse : kScaleType == Element::kNone);

  // In a block format, a strip has one scale for each record or, if it interleaves gate and up,
  // two.
  static constexpr int kStripScales = is_gated(kOperands) ? 2 : 1;
  static constexpr u32 kBlockTrait = is_gated(kOperands) ? kScalesAlternate : kScalesAreShared;

  using Ring = StageRing<kOperands, kTiling>;

 public:
  using TileAccumulators = Chunk[kWidth * kStripChunks];

  // A whole warp asks this once, since the load would otherwise delay the start of each tile.
  NEEDLEFISH_DEVICE static bool has_block_scales(const LinearArguments& args) {
    if constexpr (kScaleType == Element::kNone) return true;
    u32 traits = kBlockTrait;
#pragma unroll 4
    for (int expert = lane_index(); expert < max(args.experts.count, 1); expert += kLanes) {
      traits &= traits_of_strip(args, 0, expert);
    }
    return __all_sync(~0u, traits != 0);
  }

  // `rows` is the number of the warpgroup's tokens that x has.
  NEEDLEFISH_DEVICE TokenProduct(int warpgroup, int rows, bool has_block_scales)
      : warpgroup_(warpgroup), rows_(rows), has_block_scales_(has_block_scales) {}

  // This takes `records` stages from the ring. The accumulators of absent strips mean nothing.
  NEEDLEFISH_DEVICE void multiply(TileAccumulators& accumulators, Ring& ring, int records,
                                  int strips) {
    if (kWidth == 1 || strips == kWidth) {
      multiply_strips<kWidth>(accumulators, ring, records);
    } else {
      multiply_strips<larger(kWidth - 1, 1)>(accumulators, ring, records);
    }
  }

 private:
  template <int kStrips>
  NEEDLEFISH_DEVICE void multiply_strips(TileAccumulators& all_accumulators, Ring& ring,
                                         int records) {
    Chunk accumulators[kStrips * kStripChunks] = {};
    if constexpr (kIsSparse) {
      multiply_compressed<kStrips>(accumulators, ring, records);
    } else if (has_block_scales_) {
      multiply_dense<kStrips, /*kIsBlockScaled=*/true>(accumulators, ring, records);
    } else {
      multiply_dense<kStrips, /*kIsBlockScaled=*/false>(accumulators, ring, records);
    }
#pragma unroll
    for (int i = 0; i < kWidth * kStripChunks; ++i) {
      all_accumulators[i] = i < kStrips * kStripChunks ? accumulators[i] : Chunk{};
    }
  }

  template <int kStrips>
  NEEDLEFISH_DEVICE void multiply_compressed(Chunk (&accumulators)[kStrips * kStripChunks],
                                             Ring& ring, int records) const {
    using Sparse =
        SparseProduct<kOperands, kTiling, kStepBytes, direct_offset(kFormat, 0, 2 * kStepBytes)>;
    const bool has_row = lane_token() + lane_index() % 2 * 8 < rows_;
    const auto metadata_at = [&](SharedAddress word) -> u32 {
      // The metadata must be valid even in a row beyond M.
      const u32 bits = load_shared<u32>(word);
      return has_row ? bits : quad_pattern(0, 1) * 0x11111111;
    };
    Sparse::template multiply<kStrips * kStripChunks>(
        accumulators, ring, records, [&](const Ring& stage) -> SparseRecord {
          // A token's quads are in order, and lanes share them out as metadata_place() has it.
          const SharedAddress word = x_tail(stage, lane_index() % 2) + lane_index() % 4 / 2 * 4;
          return {x_of(stage),
                  MatrixDescriptor::of_direct_codes(stage.codes(0), kFormat),
                  {metadata_at(word), metadata_at(word + 8)}};
        });
  }

  // These are the scales of a lane's two tokens in one record and, in a block format, of its
  // strips.
  template <int kStrips>
  struct RecordScales {
    float2 tokens{1, 1};
    Stored<kScaleType> strips[kStrips] = {};
  };

  template <int kStrips, bool kIsBlockScaled>
  NEEDLEFISH_DEVICE RecordScales<kStrips> wait_for_record(const Ring& ring) const {
    ring.wait_until_full();
    RecordScales<kStrips> scales;
    if constexpr (kHasXScales) {
      scales.tokens = {load_shared<float>(x_tail(ring, 0)), load_shared<float>(x_tail(ring, 1))};
    }
#pragma unroll
    for (int strip = 0; strip < kStrips && kIsBlockScaled; ++strip) {
      scales.strips[strip] = load_weight_scales(ring, strip, 0);
    }
    return scales;
  }

  // While a record's last pass runs, the warpgroup waits for the next and loads its scales. The
  // bits do not depend on kIsBlockScaled, so an expert gives those of `linear` on its weight alone.
  template <int kStrips, bool kIsBlockScaled>
  NEEDLEFISH_DEVICE void multiply_dense(Chunk (&accumulators)[kStrips * kStripChunks], Ring& ring,
                                        int records) const {
    // A narrow tile of three strips has registers for all of its products, so it makes one pass.
    constexpr int kPassStrips =
        kStrips < kWidth ? kStrips : pass_columns(kTiling, kOperands) / kStripChannels;
    RecordScales<kStrips> loaded = wait_for_record<kStrips, kIsBlockScaled>(ring);
#pragma unroll 1
    while (records > 0) {
      const Ring stage = ring;
#pragma unroll
      for (int first = 0; first < kStrips; first += kPassStrips) {
        const bool is_last = first + kPassStrips == kStrips;
        Chunk products[kPassStrips * kStripChunks];
        start_pass(products, stage, first);

        const float2 tokens = loaded.tokens;
        float2 scales[kPassStrips][kStripScales];  // Each pair is for the lane's two tokens.
#pragma unroll
        for (int strip = 0; strip < kPassStrips && kIsBlockScaled; ++strip) {
          const auto [even, odd] = as_floats(loaded.strips[first + strip]);
          scales[strip][0] = times_tokens(even, tokens);
          if constexpr (kStripScales == 2) scales[strip][1] = times_tokens(odd, tokens);
        }
        if (is_last) {
          ring.advance();
          if (--records > 0) loaded = wait_for_record<kStrips, kIsBlockScaled>(ring);
        }

        wgmma_wait<0>();
        pin(products);
        if (kIsBlockScaled && is_last) Ring::release(stage.empty());
#pragma unroll
        for (int i = 0; i < kPassStrips * kStripChunks; ++i) {
          Chunk& sum = accumulators[first * kStripChunks + i];
          if constexpr (!kHasXScales) {
            sum = sum + products[i];
          } else if constexpr (kIsBlockScaled) {
            add_product(sum, products[i], scales[i / kStripChunks][i % kStripScales], {1, 1});
          } else {
            add_product(sum, products[i], tokens, column_scales(stage, first * kStripChunks + i));
          }
          pin(sum);  // Without this, two passes' products would be held at once.
        }
      }
      if constexpr (!kIsBlockScaled) {
        fence_for_tma();  // No wgmma has waited for the loads of the columns' scales.
        Ring::release(stage.empty());
      }
    }
  }

  template <int kChunks>
  NEEDLEFISH_DEVICE void start_pass(Chunk (&products)[kChunks], const Ring& stage,
                                    int first_strip) const {
    const MatrixDescriptor x = x_of(stage);
    const auto weights = MatrixDescriptor::of_direct_codes(stage.codes(0), kFormat) +
                         first_strip * Ring::kCodesBytes;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<kOperands.x>(products, x + step * kStepBytes, Dense{},
                         weights + direct_offset(kFormat, 0, step * kStepBytes),
                         /*accumulates=*/step > 0);
    }
    wgmma_commit();
  }

  // The result has the scales of a channel and of the next one.
  NEEDLEFISH_DEVICE static Stored<kScaleType> load_weight_scales(const Ring& ring, int strip,
                                                                 int channel) {
    if constexpr (kScaleType == Element::kNone) {
      return {};
    } else {
      constexpr int kBytes = bytes_of(kScaleType);
      const SharedBytes place{ring.tail(strip) + channel * kBytes};
      return {place.load<2 * kBytes>(0)};
    }
  }

  NEEDLEFISH_DEVICE static float2 times_tokens(float scale, float2 tokens) {
    float2 products{tokens.x * scale, tokens.y * scale};
    // Without this, the factors would be copied aside when the next record's are loaded.
    if constexpr (kHasXScales) asm volatile("" : "+f"(products.x), "+f"(products.y));
    return products;
  }

  NEEDLEFISH_DEVICE static float2 as_floats(Stored<kScaleType> scales) {
    if constexpr (kScaleType == Element::kNone) {
      return {1, 1};
    } else {
      return normal_scales(scales);
    }
  }

  // The result has the scales of a lane's two columns in one of the tile's chunks.
  NEEDLEFISH_DEVICE static float2 column_scales(const Ring& ring, int chunk) {
    const int channel = lane_channels(chunk % kStripChunks / 2);
    const float2 first = as_floats(load_weight_scales(ring, chunk / kStripChunks, channel));
    const float2 second = as_floats(load_weight_scales(ring, chunk / kStripChunks, channel + 2));
    return chunk % 2 == 0 ? float2{first.x, second.x} : float2{first.y, second.y};
  }

  NEEDLEFISH_DEVICE MatrixDescriptor x_of(const Ring& ring) const {
    const SharedAddress rows = ring.x_box(0, 0) + warpgroup_ * kWarpgroupRows * Ring::kBoxRowBytes;
    return MatrixDescriptor::of_box(rows, Ring::kBoxRowBytes);
  }

  // The scale or the metadata of the lane's first or second token is at this address.
  NEEDLEFISH_DEVICE SharedAddress x_tail(const Ring& ring, int token) const {
    return ring.x_tails(0) + (warpgroup_ * kWarpgroupRows + lane_token() + 8 * token) *
                                 x_tail_bytes(kTiling, kOperands);
  }

  int warpgroup_;
  int rows_;
  bool has_block_scales_;
};

}  // namespace needlefish::kernels
