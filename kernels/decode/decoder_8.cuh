// Turns a record's codes into A fragments of int8 or FP8. They are exact and unscaled, but for
// Scaling::kInWeights, which folds: it rounds (value - zero point) * scale to 8 bits.
#pragma once

#include "kernels/decode/native_view.cuh"
#include "kernels/ptx/mma.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// A codec is made from these parameters of one channel in one slot.
struct SlotParameters {
  int channel;  // The lane's even channel is 0, and its odd one is 1.
  float scale;  // A codec that folds takes the scale in units of the 8-bit codes.
  u32 zero_point;
  // An instruction has room for only one constant. Adding this zero keeps a second constant in a
  // register, where ptxas would otherwise rebuild it for each use.
  u32 opaque_zero;
};

// Each of these codecs turns a word of codes into a register of a fragment.

template <RecordFormat kFormat>
struct WidenedIntegers {
  static constexpr int kSpareBits = 8 - stored_bits(kFormat);
  static constexpr u32 kMask = (0xffu >> kSpareBits) * 0x01010101;

  u32 offsets;
  u32 high_bits;

  NEEDLEFISH_DEVICE static WidenedIntegers make(SlotParameters slot) {
    return {(0x80 - slot.zero_point) * 0x01010101, 0x80808080 + slot.opaque_zero};
  }

  // Differences are taken with 128 added, so that no byte borrows from the next.
  NEEDLEFISH_DEVICE u32 decode(u32 word, int channel) const {
    const int shift = bits_of(kFormat.code) == 4 ? 4 * channel : 0;  // Nibbles share their bytes.
    return widening_factor(kFormat) > 1
               ? (word << (kSpareBits - shift) & kMask << kSpareBits) ^ high_bits
               : ((word >> shift & kMask) + offsets) ^ 0x80808080;
  }
};

// An integer multiplication scales two codes, in 8.8 fixed point. The odd channel's codes are left
// where they lie, 16 times too large, so a scale is rounded to sixteenths.
struct FoldedInt4 {
  u32 multiplier;
  u32 addend;

  NEEDLEFISH_DEVICE static FoldedInt4 make(SlotParameters slot) {
    const u32 sixteenths =
        __float_as_uint(fmaf(slot.scale, 16, kRounder)) - __float_as_uint(kRounder);
    // Ties go up in the low half and down in the high one, which leaves no bias. Being off the tie
    // also absorbs what a negative low half borrows.
    constexpr u32 kHalves = 129 | 127 << 16;
    return {slot.channel == 0 ? sixteenths * 16 : sixteenths,
            kHalves - sixteenths * (slot.zero_point * 16 * 0x10001)};
  }

  NEEDLEFISH_DEVICE u32 decode(u32 word, int channel) const {
    const u32 mask = 0x000f000f << 4 * channel;
    return permute_bytes((word & mask) * multiplier + addend,
                         (word >> 8 & mask) * multiplier + addend, 0x7351);
  }
};

// The prmt instruction looks four codes up in a table of 8 bytes, so 16 codes need two tables. The
// table that lacks a code returns a sign bit repeated eight times. That bit is known for the first
// table and is kept at zero in the second, so exclusive or can merge the two results.
template <bool kFolds>
struct Int4AsFp8 {
  uint2 small;  // 1 to 4 times the scale's magnitude, and their negatives.
  uint2 large;  // 5, 6, 7 and 0 times, and the complements of -5 to -8 times.
  u32 signs;

  NEEDLEFISH_DEVICE static Int4AsFp8 make(SlotParameters slot) {
    const float size = fabsf(slot.scale);
    const u32 small = kFolds ? round_to_fp8({size, 2 * size, 3 * size, 4 * size}) : 0x48444038;
    const u32 large = kFolds ? round_to_fp8({5 * size, 6 * size, 7 * size, 8 * size}) : 0x504e4c4a;
    const u32 zero = kFolds ? 0 : slot.opaque_zero;
    return {{small + zero, small | 0x80808080},
            {(large & 0x00ffffff) + zero, large ^ 0x7f7f7f7f},
            kFolds && slot.scale < 0 ? 0x80808080 : 0};
  }

  NEEDLEFISH_DEVICE u32 decode(u32 word, int channel) const {
    const u32 shift = 16 * channel;
    u32 flipped = word ^ 0x88888888;
    asm("" : "+r"(flipped));  // Without this, ptxas would compute it again for each channel.
    return permute_bytes(small.x, small.y, word >> shift) ^
           permute_bytes(large.x, large.y, flipped >> shift) ^ signs;
  }
};

// Codes of 2 or 3 bits need only one such table, and are their own selectors.
template <int kMiddle, bool kFolds>
struct SqueezedAsFp8 {
  uint2 values;

  NEEDLEFISH_DEVICE static SqueezedAsFp8 make(SlotParameters slot) {
    if constexpr (!kFolds) {  // These are -4 to 3 in E4M3, or -2 to 1.
      return {{(kMiddle == 4 ? 0xb8c0c4c8 : 0x3800b8c0) + slot.opaque_zero,
               kMiddle == 4 ? 0x44403800u : 0}};
    }
    const auto four_from = [scale = slot.scale](int low) {
      return round_to_fp8({low * scale, (low + 1) * scale, (low + 2) * scale, (low + 3) * scale});
    };
    return {{four_from(-kMiddle), kMiddle == 4 ? four_from(0) : 0}};
  }

  NEEDLEFISH_DEVICE u32 decode(u32 word, int channel) const {
    return permute_bytes(values.x, values.y, word >> 16 * channel);
  }
};

template <RecordFormat kFormat, bool kFolds>
using IntegersAsFp8 =
    Choose<is_squeezed(kFormat), SqueezedAsFp8<middle_code(kFormat), kFolds>, Int4AsFp8<kFolds>>;

// The result is that of normal_scales(), unless a scale is under 2^-126 of its channel's largest.
// A bf16 scale takes one instruction here, where a chain of two would stall a record's wgmmas.
template <Element kType>
NEEDLEFISH_DEVICE float2 scales_for_products(Stored<kType> scales) {
  if constexpr (kType == Element::kBFloat16) {
    using Scales = Pair<kType>;
    // A bf16 in the high half of a word, with zero in the low half, is the same value as a float.
    const Scales factor{Scales::two_to_the(-top_scale_exponent(kType)).bits & 0xffff0000};
    const auto normal = [&](int channel) {
      const Scales twice = Scales{scales.bits.word[0]}.broadcast(channel);
      return __uint_as_float(multiply_add(twice, factor, Scales{0}).bits);
    };
    return {normal(0), normal(1)};
  } else {
    return normal_scales(scales);
  }
}

template <Operands kOperands, Scaling kScaling>
class Decoder8 {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kFolds = kScaling == Scaling::kInWeights;
  static constexpr int kLoadSteps = load_steps(kFormat);
  // A slot spans this many half steps.
  static constexpr int kSlotHalves = 2 * record_steps(kFormat) / kFormat.slots;
  static constexpr float kLargestCode =
      highest_code(kOperands.x == Element::kInt8 ? TokenCode::kInt8 : TokenCode::kFp8);
  using Codec = Choose<kFormat.code == Code::kInt4ToFp8, IntegersAsFp8<kFormat, kFolds>,
                       Choose<kFolds, FoldedInt4, WidenedIntegers<kFormat>>>;

 public:
  // A decoder that folds has one more factor, the channel's largest weight, which the epilogue
  // loads.
  NEEDLEFISH_DEVICE static float unit(int /*channel*/) {
    constexpr float kUnit = power_of_two(-product_exponent(kOperands.x)) /
                            (kFolds ? kLargestCode : widening_factor(kFormat));
    return kUnit;
  }

  NEEDLEFISH_DEVICE void start(const LinearArguments& args, int channel, int expert) {
    opaque_zero_ = static_cast<u32>(channel) >> 31;
    if constexpr (kFolds) {
      constexpr float kTop = kLargestCode * power_of_two(-top_scale_exponent(kFormat.scale));
      const auto largest = *reinterpret_cast<const float2*>(
          args.experts.array(args.channel_extras, expert) + channel);
      fold_factors_ = {kTop * __fdividef(1, largest.x), kTop * __fdividef(1, largest.y)};
    }
  }

  NEEDLEFISH_DEVICE void load(const NativeView<kFormat>& view, int step, int slab = 0) {
    if (step % kLoadSteps == 0) codes_ = view.codes(step, slab);
    load_scales(view, step, slab);
  }

  // This loads a step whose number is known only at run time. Decode it as step 0.
  NEEDLEFISH_DEVICE void load_one_step(const NativeView<kFormat>& view, int step) {
    codes_ = view.one_step_codes(step);
    load_scales(view.from_step(step), 0);
  }

  // Codes that need no decoding stay in shared memory, so wgmma needs only this loaded.
  NEEDLEFISH_DEVICE void load_scales(const NativeView<kFormat>& view, int step, int slab = 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if ((2 * step + half) % kSlotHalves != 0) {
        codecs_[half][0] = codecs_[1 - half][0];
        codecs_[half][1] = codecs_[1 - half][1];
        scales_[half] = scales_[1 - half];
        continue;
      }
      const int slot = (2 * step + half) / kSlotHalves;
      const auto scales = view.scales(slot, slab);
      const auto zero_points = view.zero_points(slot, slab);
      float2& own = scales_[half];
      if constexpr (kFolds) {
        own = {scales.get(0) * fold_factors_.x, scales.get(1) * fold_factors_.y};
      } else if constexpr (kFormat.scale != Element::kNone) {
        own = scales_for_products(scales);
      }
#pragma unroll
      for (int channel = 0; channel < 2; ++channel) {
        const u32 zero_point =
            kFormat.zero_point == Element::kNone ? middle_code(kFormat) : zero_points.byte(channel);
        codecs_[half][channel] =
            Codec::make({channel, channel == 0 ? own.x : own.y, zero_point, opaque_zero_});
      }
    }
  }

  NEEDLEFISH_DEVICE Fragment decode(int step) const {
    const auto [words] = codes_.of_step(step);
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = words[i * step_words(kFormat.code) / 4];
      const int channel = register_channel(i);
      fragment.word[i] =
          is_direct(kFormat.code) ? word : codecs_[i / 2][channel].decode(word, channel);
    }
    return fragment;
  }

  NEEDLEFISH_DEVICE float2 accumulator_scales(int half = 0) const {
    return kFormat.scale == Element::kNone ? float2{1, 1} : scales_[half];
  }

  // The compiler may not move the loads of start() past this call.
  NEEDLEFISH_DEVICE void finish_start() {
    asm volatile("" : "+f"(fold_factors_.x), "+f"(fold_factors_.y));
  }

 private:
  LoadedCodes<kFormat> codes_;
  Codec codecs_[2][2];  // [half of the step][channel]
  float2 scales_[2]{};
  float2 fold_factors_{};
  u32 opaque_zero_{};
};

// Scaling::kByStrip has two decoders, and the strip's traits say which one it takes.
template <Operands kOperands>
struct DecoderByStrip {
  Decoder8<kOperands, Scaling::kInWeights> folding;
  Decoder8<kOperands, Scaling::kOnAccumulators> exact;
  u32 traits;

  NEEDLEFISH_DEVICE void start(const LinearArguments& args, int channel, int expert) {
    traits = traits_of_strip(args, channel / kStripChannels, expert);
    folding.start(args, channel, expert);
    exact.start(args, channel, expert);
  }

  NEEDLEFISH_DEVICE bool folds() {
    folding.finish_start();  // Otherwise its loads would wait for the load of the traits.
    return (uniform(traits) & kFoldsClosely) != 0;
  }
};

// These functions return the decoder of one road, whether the kernel has two roads or only one.
template <Scaling kRoad, class OnlyDecoder>
NEEDLEFISH_DEVICE auto& decoder_for(OnlyDecoder& decoder) {
  return decoder;
}

template <Scaling kRoad, Operands kOperands>
NEEDLEFISH_DEVICE auto& decoder_for(DecoderByStrip<kOperands>& both) {
  if constexpr (kRoad == Scaling::kInWeights) {
    return both.folding;
  } else {
    return both.exact;
  }
}

}  // namespace needlefish::kernels
