// Quantises x in one pass: a block takes a row, and holds it in registers while it finds the scale.
// The rule is in layout/token_scale.h.
#pragma once

#include "kernels/prologue/norm.cuh"
#include "kernels/prologue/pruning.cuh"
#include "kernels/prologue/routes.cuh"
#include "kernels/prologue/source_rows.cuh"
#include "kernels/ptx/fp8.cuh"
#include "kernels/ptx/memory.cuh"

namespace needlefish::kernels {

template <Quantizer kQuantizer>
class RowQuantizer {
  static constexpr TokenCode kCode = kQuantizer.code;
  static constexpr bool kHasZeroPoints =
      kQuantizer.parameters == TokenParameters::kScaleAndZeroPoint;
  static constexpr bool kHasGroups = kQuantizer.parameters == TokenParameters::kScaleForEachRecord;
  static constexpr bool kCompresses = kQuantizer.pruning == Pruning::kCompresses;
  static constexpr int kGroupLanes = kRecordInputs / kPrepareVector;

  using Vector = Words<16>;  // Eight 16-bit values.
  using Codes = Words<8>;
  using Normalizer = RowNorm<kQuantizer.source, kQuantizer.is_regular>;

 public:
  NEEDLEFISH_DEVICE static void run(const QuantizeArguments& args) {
    if constexpr (kQuantizer.normalizes) Normalizer::prefetch(args.rows, args.norm);
    // The wait comes first, so that the main loop may read its weights as soon as it starts.
    wait_for_previous_kernel();
    allow_next_kernel();
    int source = blockIdx.x;
    int row = source;
    if constexpr (kQuantizer.gathers) {
      source = blockIdx.x / args.routes.choices;
      row = row_of_choice(args.routes, blockIdx.x);
      if (threadIdx.x == 0) args.routes.rows[blockIdx.x] = row;
      if (row < 0) return;
    }
    const QuantizeArguments own = at_row(args, source, row);
    if constexpr (kQuantizer.source == Element::kNone) {
      rearrange(own);
    } else {
      quantize(own);
    }
  }

 private:
  using Source = Choose<kQuantizer.source == Element::kNone, u8, u16>;

  // The result has every pointer moved to the block's own row, in x and in the results.
  NEEDLEFISH_DEVICE static QuantizeArguments at_row(QuantizeArguments args, i64 source, int row) {
    if constexpr (!kQuantizer.is_regular) args.rows = for_row(args.rows, row);
    if constexpr (kQuantizer.is_static) {
      args.static_scale =
          args.rows.experts.array(args.static_scale, expert_of(args.rows.experts, row));
    }
    args.rows.x = row_of<Source>(args.rows, source);
    args.given_scales += source * args.given_token_step;
    args.given_zero_points += source;
    args.codes += row * args.pitch;
    args.scales += i64{row} * args.token_step;
    args.zero_points += row;
    args.metadata += i64{row} * kTokenMetadataBytes;
    return args;
  }

  // These are the magnitudes of the lowest and the highest among some values and zero, as the bits
  // of floats. Such bits order as integers do, with NaN above infinity.
  struct Extremes {
    u32 below;
    u32 above;
  };

  NEEDLEFISH_DEVICE static void quantize(const QuantizeArguments& args) {
    const SourceRows& rows = args.rows;
    HeldRow values;
    load_row<kQuantizer.is_regular>(values, rows,
                                    args.streams_x ? streaming_policy() : normal_policy());
    if constexpr (kQuantizer.normalizes) Normalizer::apply(values, rows, args.norm);
    if constexpr (kQuantizer.squared_relu) {
      // Only the ReLU is applied here. Pruning compares the values before they
      // are squared.
#pragma unroll
      for (Vector& vector : values) {
#pragma unroll
        for (u32& word : vector.word) word = higher(Pair<kQuantizer.source>{word}, {}).bits;
      }
    }

    const TokenScale scale =
        kHasGroups ? store_group_scales(args, values) : store_row_scale(args, values);
    const float own_inverse = __frcp_rn(scale.scale);
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (i * blockDim.x >= rows.vectors) break;
      int vector = held_vector(i);
      if constexpr (kQuantizer.normalizes && kHasGroups && !kQuantizer.is_regular) {
        // Without this, the norm's indices would stay in registers, and spill on sm_80.
        asm volatile("" : "+r"(vector));
      }
      const float inverse =
          kHasGroups ? __shfl_sync(~0u, own_inverse, i, kGroupLanes) : own_inverse;
      if constexpr (kCompresses) {
        // Compression runs to the end of the record, so that all of its metadata is valid.
        if (vector < round_up(rows.vectors, kGroupLanes))
          compress(args, vector, values[i], inverse);
        continue;
      }
      if (vector >= rows.vectors) continue;
      if constexpr (kQuantizer.pruning == Pruning::kZeroes)
        values[i] = PrunedQuads(values[i]).in_place();
      store(args, vector, encode(values[i], inverse, scale.zero_point), scale.zero_point);
    }
  }

  NEEDLEFISH_DEVICE static TokenScale store_row_scale(const QuantizeArguments& args,
                                                      const HeldRow& values) {
    const TokenScale static_scale = kQuantizer.is_static ? *args.static_scale : TokenScale{};
    const TokenScale scale = scale_of(over_block(extremes_of<kHeldVectors>(values)), static_scale);
    if (threadIdx.x == 0) store_scale(args, 0, scale);
    return scale;
  }

  // The same 16 lanes hold a group in each of their vectors. Dividing is slow, so lane i of them
  // alone finds the scale for vector i, and returns it.
  NEEDLEFISH_DEVICE static TokenScale store_group_scales(const QuantizeArguments& args,
                                                         const HeldRow& values) {
    static_assert(kHeldVectors <= kGroupLanes);
    const int own = threadIdx.x % kGroupLanes;
    Extremes extremes{};
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      // Besides sparing short rows, a branch keeps ptxas from putting off the last loads until
      // here.
      if (i % 2 == 0 && i * blockDim.x >= args.rows.vectors) break;
      const Extremes of_group = over_group(extremes_of<1>(values + i));
      if (i == own) extremes = of_group;
    }
    const TokenScale scale = scale_of(extremes, {});
    const int first_vector = held_vector(own) - own;
    if (own < kHeldVectors && first_vector < args.rows.vectors) {
      store_scale(args, first_vector / kGroupLanes, scale);
    }
    return scale;
  }

  NEEDLEFISH_DEVICE static void compress(const QuantizeArguments& args, int vector, Vector values,
                                         float inverse) {
    const PrunedQuads quads(values);
    reinterpret_cast<u32*>(args.codes)[vector] = encode(quads.kept(), inverse, 0).word[0];
    const i64 tail = static_cast<i64>(vector / kGroupLanes) * x_tails_pitch(args.rows.m);
    args.metadata[tail * kTokenMetadataBytes + vector % kGroupLanes] = quads.metadata();
  }

  // This copies codes that the caller made, when the main loop cannot read them where they are.
  NEEDLEFISH_DEVICE static void rearrange(const QuantizeArguments& args) {
    const SourceRows& rows = args.rows;
    const int groups = kHasGroups ? ceil_div(rows.k, kRecordInputs) : 1;
    const int zero_point = kHasZeroPoints ? *args.given_zero_points : 0;
    for (int group = threadIdx.x; group < groups; group += blockDim.x) {
      const float scale = args.given_scales[i64{group} * args.given_group_step];
      store_scale(args, group, {checked_scale(scale, zero_point), zero_point});
    }
    const u8* const x = static_cast<const u8*>(rows.x);
#pragma unroll 4
    for (int vector = threadIdx.x; vector < rows.vectors; vector += blockDim.x) {
      Codes codes;
      if constexpr (kQuantizer.unpacks) {
        codes = unpack(reinterpret_cast<const u32*>(x)[vector]);
      } else if constexpr (kQuantizer.is_regular) {
        codes = bit_cast<Codes>(reinterpret_cast<const uint2*>(x)[vector]);
      } else {
        codes = low_bytes(gather_vector(rows, vector, [&](int column) { return x[column]; }));
      }
      store(args, vector, codes, zero_point);
    }
  }

  template <int kVectors>
  NEEDLEFISH_DEVICE static Extremes extremes_of(const Vector* vectors) {
    using X = Pair<kQuantizer.source>;
    X low{};
    X high{};
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      low = lower(low, X{vectors[i / 4].word[i % 4]});
      high = higher(high, X{vectors[i / 4].word[i % 4]});
    }
    if constexpr (kQuantizer.squared_relu) {
      low = {};
      high = high * high;
    }
    const auto size = [](X pair) {
      const auto bits = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
      return max(bits(pair.get(0)), bits(pair.get(1)));
    };
    if constexpr (kHasZeroPoints) return {size(low), size(high)};
    return {0, max(size(low), size(high))};
  }

  NEEDLEFISH_DEVICE static Extremes over_warp(Extremes own) {
    return {kHasZeroPoints ? __reduce_max_sync(~0u, own.below) : 0,
            __reduce_max_sync(~0u, own.above)};
  }

  NEEDLEFISH_DEVICE static Extremes over_block(Extremes own) {
    __shared__ Extremes of_warp[kMostRowThreads / kLanes];
    own = over_warp(own);
    if (lane_index() == 0) of_warp[threadIdx.x / kLanes] = own;
    __syncthreads();
    return over_warp(lane_index() < blockDim.x / kLanes ? of_warp[lane_index()] : Extremes{});
  }

  NEEDLEFISH_DEVICE static Extremes over_group(Extremes own) {
#pragma unroll
    for (int distance = 1; distance < kGroupLanes; distance *= 2) {
      own.above = max(own.above, __shfl_xor_sync(~0u, own.above, distance));
    }
    return own;
  }

  NEEDLEFISH_DEVICE static TokenScale scale_of(Extremes extremes, TokenScale static_scale) {
    constexpr u32 kInfinity = 0x7f800000;
    if (max(extremes.below, extremes.above) >= kInfinity) return {not_a_number(), 0};
    if constexpr (kQuantizer.is_static) return static_scale;
    const float low = -__uint_as_float(extremes.below);
    const float high = __uint_as_float(extremes.above);
    return kHasZeroPoints ? asymmetric_scale(kCode, low, high) : symmetric_scale(kCode, low, high);
  }

  template <int kBytes>
  NEEDLEFISH_DEVICE static Words<kBytes / 2> encode(Words<kBytes> values, float inverse,
                                                    int zero_point) {
    if (isnan(inverse)) return {};
    const auto scaled = [&](int i) {
      // The product must not be fused with the next addition, which would change how ties round.
      const Pair<kQuantizer.source> pair{values.word[i / 2]};
      return __fmul_rn((kQuantizer.squared_relu ? pair * pair : pair).get(i % 2), inverse);
    };
    const auto integer = [&](int i) {
      float value = scaled(i);
      if constexpr (kQuantizer.is_static || kHasZeroPoints) {
        value =
            fminf(fmaxf(value, lowest_code(kCode) - zero_point), highest_code(kCode) - zero_point);
      }
      return __float_as_uint(value + kRounder) + (kHasZeroPoints ? zero_point : 0);
    };
    Words<kBytes / 2> codes;
#pragma unroll
    for (int i = 0; i < kBytes / 2; i += 4) {
      codes.word[i / 4] =
          kCode == TokenCode::kFp8
              ? round_to_fp8({scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3)})
              : permute_bytes(permute_bytes(integer(i), integer(i + 1), 0x40),
                              permute_bytes(integer(i + 2), integer(i + 3), 0x40), 0x5410);
    }
    return codes;
  }

  // Signs are extended with 128 added, so that no byte borrows from the next.
  NEEDLEFISH_DEVICE static Codes unpack(u32 nibbles) {
    const auto extended = [&](u32 selector) {
      const u32 bytes = permute_bytes(nibbles, nibbles >> 4, selector) & 0x0f0f0f0f;
      return ((bytes ^ 0x08080808) + 0x78787878) ^ 0x80808080;
    };
    return {extended(0x5140), extended(0x7362)};
  }

  NEEDLEFISH_DEVICE static Codes low_bytes(uint4 vector) {
    return {permute_bytes(vector.x, vector.y, 0x6420), permute_bytes(vector.z, vector.w, 0x6420)};
  }

  NEEDLEFISH_DEVICE static uint4 widen(Codes codes, int zero_point) {
    using Half = Pair<Element::kFloat16>;
    Vector wide;
#pragma unroll
    for (int i = 0; i < kPrepareVector; i += 2) {
      const u32 word = codes.word[i / 4];
      const auto integer = [&](int byte) {
        return static_cast<signed char>(word >> 8 * byte) - zero_point;
      };
      const Half pair = kCode == TokenCode::kFp8
                            ? keeping_nans(widen_fp8<Element::kFloat16>(word, i % 4, i % 4 + 1)) *
                                  Half::two_to_the(-kWidenedFp8Exponent<Element::kFloat16>)
                            : Half::round(integer(i % 4), integer(i % 4 + 1));
      wide.word[i / 2] = pair.bits;
    }
    return bit_cast<uint4>(wide);
  }

  NEEDLEFISH_DEVICE static void store(const QuantizeArguments& args, int vector, Codes codes,
                                      int zero_point) {
    // The weights at a padding position may be anything, so x must be 0 there, and not its zero
    // point.
    uint4 present{~0u, ~0u, ~0u, ~0u};
    if constexpr (kHasZeroPoints && !kQuantizer.is_regular) {
      present = gather_vector(args.rows, vector, [](int) { return 0xffff; });
    }
    u8* const row = args.codes;
    if constexpr (kQuantizer.widens) {
      const auto [x, y, z, w] = widen(codes, zero_point);
      reinterpret_cast<uint4*>(row)[vector] = {x & present.x, y & present.y, z & present.z,
                                               w & present.w};
    } else if (kQuantizer.is_regular ||
               (reinterpret_cast<u64>(row) | args.pitch) % sizeof codes == 0) {
      const auto [mask] = low_bytes(present);
      reinterpret_cast<uint2*>(row)[vector] = {codes.word[0] & mask[0], codes.word[1] & mask[1]};
    } else {  // The caller's own rows are unaligned, and end at K.
#pragma unroll
      for (int i = 0, column = vector * kPrepareVector; i < kPrepareVector; ++i, ++column) {
        if (column < args.rows.k) row[column] = codes.word[i / 4] >> i % 4 * 8;
      }
    }
  }

  NEEDLEFISH_DEVICE static void store_scale(const QuantizeArguments& args, int group,
                                            TokenScale scale) {
    args.scales[i64{group} * args.group_step] = scale.scale;
    if constexpr (kHasZeroPoints) *args.zero_points = scale.zero_point;
  }
};

}  // namespace needlefish::kernels
