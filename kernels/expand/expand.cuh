// Expands a packed weight to a plain [N, K] matrix of 16-bit floats, for the backward pass.
//
// A block takes one record, and each of its warps a slab. A warp decodes its fragments as a main
// loop would, and passes them through shared memory so that it can store whole lines of each row.
// Weights are worked out in fp32, so with one level of 16-bit scales they are rounded only once.
#pragma once

#include "kernels/decode/codecs.cuh"
#include "kernels/decode/decoder_8.cuh"
#include "kernels/decode/native_view.cuh"
#include "kernels/ptx/sync.cuh"
#include "layout/expansion.h"

namespace needlefish::kernels {

template <RecordFormat kFormat, Element kType>
class Expander {
  static constexpr Code kCode = kFormat.code;
  static constexpr int kRun = register_codes(kCode);
  // A slot spans this many half steps.
  static constexpr int kSlotHalves = 2 * record_steps(kFormat) / kFormat.slots;
  static constexpr int kVectorInputs = kLoadBytes / 2;
  static constexpr int kRowVectors = kRecordInputs / kVectorInputs;
  using Half = Pair<Element::kFloat16>;

 public:
  NEEDLEFISH_DEVICE static void run(const ExpandArguments& args) {
    const int slab = warp_index();
    const int first_row = blockIdx.x / args.strip_records * kStripChannels + slab * kSlabChannels;
    const i64 expert_offset = blockIdx.y * args.expert_stride;
    const SharedAddress record = shared_base();
    const SharedAddress tile = record + record_bytes(kFormat) + slab * kExpandedSlabBytes;

    wait_for_previous_kernel();
    const float2 channel_scales = *reinterpret_cast<const float2*>(
        args.channel_scales + expert_offset + (first_row + lane_channel(lane_index())) * 4);
    fetch(args.records + expert_offset + i64{blockIdx.x} * record_bytes(kFormat), record);
    decode_slab(record, slab, channel_scales, tile);
    __syncwarp();
    store_slab(args, expert_offset, first_row, tile);
  }

 private:
  // The values of the codes in one register of a fragment.
  struct Run {
    float value[kRun];
  };

  NEEDLEFISH_DEVICE static void fetch(const u8* from, SharedAddress record) {
    const u32 offset = threadIdx.x * kLoadBytes;
    stream_together<record_bytes(kFormat), kExpandThreads>(record + offset, from + offset,
                                                           threadIdx.x);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  // Even channels come first in the tile, so that a warp's stores meet no bank twice.
  NEEDLEFISH_DEVICE static u32 tile_offset(int channel, int position) {
    return (channel % 2 * 8 + channel / 2) * kExpandedRowBytes + position * 2;
  }

  NEEDLEFISH_DEVICE static Run fp8_values(u32 word) {
    constexpr float kFactor = power_of_two(-kWidenedFp8Exponent<Element::kFloat16>);
    const Half low = widen_fp8<Element::kFloat16>(word, 0, 1);
    const Half high = widen_fp8<Element::kFloat16>(word, 2, 3);
    return {low.get(0) * kFactor, low.get(1) * kFactor, high.get(0) * kFactor,
            high.get(1) * kFactor};
  }

  // `words` are those of a step. Integers that have a zero point still include it.
  NEEDLEFISH_DEVICE static Run values(const u32* words, int i) {
    const int channel = register_channel(i);
    if constexpr (kCode == Code::kTable) {  // Each lane looks up one value, for the others to read.
      const float own = table_value<kFormat.table>(lane_index() % 16);
      return {__shfl_sync(~0u, own, words[0] >> code_position(kCode, i, 0) & 15),
              __shfl_sync(~0u, own, words[0] >> code_position(kCode, i, 1) & 15)};
    } else if constexpr (x_bytes(kCode) == 2) {
      using Codes = Codec<kCode, Element::kFloat16>;
      constexpr float kEven = power_of_two(-Codes::kExponent);
      constexpr float kOdd = kEven * power_of_two(-Codes::kOddShift);
      const float factor = channel == 0 ? kEven : kOdd;
      const Half pair = Codes::pair(words, i);
      return {pair.get(0) * factor, pair.get(1) * factor};
    } else if constexpr (kCode == Code::kFp8Direct) {
      return fp8_values(words[i]);
    } else if constexpr (kCode == Code::kInt4ToFp8) {
      return fp8_values(IntegersAsFp8<kFormat, false>::make({}).decode(words[i / 2], channel));
    } else {
      static_assert(traits_of(kCode).x == Element::kInt8);
      Run run;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const int bit = code_position(kCode, i, j);
        run.value[j] =
            kCode == Code::kInt8Direct
                ? static_cast<signed char>(words[i] >> 8 * j)
                : static_cast<int>(words[bit / 32] >> bit % 32 & ((1 << bits_of(kCode)) - 1));
      }
      return run;
    }
  }

  NEEDLEFISH_DEVICE static float zero_point(Stored<kFormat.zero_point> stored, int channel) {
    if constexpr (kFormat.has_minimums) {
      return 0;
    } else if constexpr (kFormat.zero_point == Element::kUInt8) {
      return stored.byte(channel);
    } else if constexpr (kFormat.zero_point != Element::kNone) {
      return stored.get(channel);
    } else {
      return has_unsigned_codes(kCode) ? middle_code(kFormat) : 0;
    }
  }

  // A slot's scales, as parts of their channels' scales.
  NEEDLEFISH_DEVICE static float2 relative_scales(Stored<kFormat.scale> stored) {
    if constexpr (kFormat.scale == Element::kNone) {
      return {1, 1};
    } else if constexpr (kFormat.scale == Element::kFloat8E4M3) {
      constexpr float kFactor =
          power_of_two(-kWidenedFp8Exponent<Element::kFloat16> - top_scale_exponent(kFormat.scale));
      const Half pair = widen_fp8<Element::kFloat16>(stored.bits.word[0], 0, 1);
      return {pair.get(0) * kFactor, pair.get(1) * kFactor};
    } else {
      return normal_scales(stored);
    }
  }

  // The same with any minimums, from one level or two.
  NEEDLEFISH_DEVICE static ScalesAndMinimums load_slot(const NativeView<kFormat>& view, int slot) {
    if constexpr (has_two_levels(kFormat)) {
      constexpr float kUnit =
          power_of_two(-top_scale_exponent(kFormat.scale) - multiplier_exponent(kFormat));
      return view.factors(0) * view.multipliers(slot, 0) *
             ScalesAndMinimums{{kUnit, kUnit}, {kUnit, kUnit}};
    } else if constexpr (kFormat.has_minimums) {
      return {relative_scales(view.scales(slot, 0)), relative_scales(view.zero_points(slot, 0))};
    } else {
      return {relative_scales(view.scales(slot, 0))};
    }
  }

  // Spreads a quad's two kept weights over its four places.
  NEEDLEFISH_DEVICE static u64 with_zeros(u32 kept, SharedAddress record, int slab, int channel,
                                          int quad) {
    const MetadataPlace place = metadata_place(kCode, channel, quad);
    const int lane = lane_index() / 4 * 4 + place.lane;
    const int pattern =
        load_shared<u64>(record + metadata_offset(kFormat, slab, lane)) >> place.bit & 0xf;
    return u64{kept & 0xffff} << 16 * kept_position(pattern, 0) |
           u64{kept >> 16} << 16 * kept_position(pattern, 1);
  }

  NEEDLEFISH_DEVICE static void decode_slab(SharedAddress record, int slab, float2 channel_scales,
                                            SharedAddress tile) {
    const NativeView<kFormat> view(record + codes_offset(kFormat, slab), record,
                                   slab * kSlabChannels);
    LoadedCodes<kFormat> codes;
    ScalesAndMinimums slot;
    Stored<kFormat.zero_point> zero_points;
#pragma unroll
    for (int step = 0; step < record_steps(kFormat); ++step) {
      if (step % load_steps(kFormat) == 0) codes = view.codes(step, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int channel = register_channel(i);
        if (const int half = 2 * step + i / 2; channel == 0 && half % kSlotHalves == 0) {
          slot = load_slot(view, half / kSlotHalves) *
                 ScalesAndMinimums{channel_scales, channel_scales};
          if (!kFormat.has_minimums) zero_points = view.zero_points(half / kSlotHalves, 0);
        }
        const float scale = channel == 0 ? slot.scales.x : slot.scales.y;
        const float minimum = channel == 0 ? slot.minimums.x : slot.minimums.y;
        const float zero = zero_point(zero_points, channel);
        const Run run = values(codes.of_step(step).word, i);
        const auto weight = [&](int j) {
          return kFormat.has_minimums ? fmaf(run.value[j], scale, minimum)
                                      : (run.value[j] - zero) * scale;
        };
#pragma unroll
        for (int j = 0; j < kRun; j += 2) {
          const u32 pair = Pair<kType>::round(weight(j), weight(j + 1)).bits;
          const int row = lane_channel(lane_index()) + channel;
          const int code = step * step_codes(kCode) + register_input(kCode, lane_index(), i) + j;
          if constexpr (kFormat.is_sparse) {
            store_shared(tile + tile_offset(row, 2 * code),
                         with_zeros(pair, record, slab, channel, code / 2));
          } else {
            store_shared(tile + tile_offset(row, code), pair);
          }
        }
      }
    }
  }

  NEEDLEFISH_DEVICE static void store_slab(const ExpandArguments& args, i64 expert_offset,
                                           int first_row, SharedAddress tile) {
    u16* const rows = args.weight + (i64{blockIdx.y} * args.n + first_row) * args.k;
    const int first_position = blockIdx.x % args.strip_records * kRecordInputs;
    if (args.source_columns == nullptr && args.k % kVectorInputs == 0) {
      const int position = lane_index() % kRowVectors * kVectorInputs;
#pragma unroll
      for (int pass = 0; pass < kSlabChannels; pass += kLanes / kRowVectors) {
        const int row = pass + lane_index() / kRowVectors;
        const uint4 vector = load_shared<uint4>(tile + tile_offset(row, position));
        if (first_row + row < args.n && first_position + position < args.k) {
          *reinterpret_cast<uint4*>(rows + i64{row} * args.k + first_position + position) = vector;
        }
      }
      return;
    }
    // Columns that packing moved, or rows that are not aligned, are stored one weight at a time.
    for (int position = lane_index(); position < kRecordInputs; position += kLanes) {
      int column = first_position + position;
      if (column >= args.positions) return;
      if (args.source_columns != nullptr) {
        column = reinterpret_cast<const int*>(args.source_columns + expert_offset)[column];
      }
      if (column < 0 || column >= args.k) continue;
      for (int row = 0; row < smaller(kSlabChannels, args.n - first_row); ++row) {
        rows[i64{row} * args.k + column] =
            SharedBytes{tile + tile_offset(row, position)}.load<2>(0).word[0];
      }
    }
  }
};

}  // namespace needlefish::kernels
