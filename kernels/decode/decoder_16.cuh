// Turns a record's codes into A fragments of a 16-bit type: (value - zero point) * scale, rounded
// once. With Scaling::kOnAccumulators they come unscaled. With minimums, the middle code serves as
// the zero point, and its own weight is added.
//
// A masked code, read as a 16-bit float, is a subnormal in proportion to its value. Packing moves
// each channel's scales to the top of their type's range by a power of two, which loses no bit, and
// the epilogue moves the accumulators back in fp32. Symmetric int4 in bf16 then takes nine
// instructions for eight weights.
#pragma once

#include "kernels/decode/codecs.cuh"
#include "kernels/decode/native_view.cuh"
#include "kernels/ptx/mma.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

template <Operands kOperands, Scaling kScaling>
class Decoder16 {
  // A slot spans this many half steps.
  static constexpr int kSlotHalves = 2 * record_steps(kOperands.format) / kOperands.format.slots;
  static constexpr Element kScaleType = kOperands.format.scale;
  static constexpr Element kZeroPointType = kOperands.format.zero_point;
  static constexpr int kLoadSteps = load_steps(kOperands.format);
  static constexpr bool kScalesWeights = kScaling == Scaling::kInWeights;
  static constexpr bool kFloatZeroPoints = bytes_of(kZeroPointType) > 1;
  static constexpr bool kHasTwoLevels = has_two_levels(kOperands.format);
  using X = Pair<kOperands.x>;
  using Codes = Codec<kOperands.format.code, kOperands.x, kOperands.format.table>;
  using View = NativeView<kOperands.format>;
  static constexpr int kMiddleCode = middle_code(kOperands.format);
  static constexpr int kLargestCode = 2 * kMiddleCode - 1;

  // A channel's largest scale gets this exponent in x's type. It is one short of the highest, which
  // leaves room for rounding. In bf16, unit() must also be 1 or more, or a tiny channel scale
  // underflows. A table's values are near 1 as decoded, so larger scales would only cost range.
  static constexpr int kSafeExponent =
      X::kIsHalf ? X::kBias - 1
      : kOperands.format.code == Code::kTable
          ? 0
          : smaller(X::kBias - 1, -Codes::kExponent - Codes::kOddShift);
  // Stored scales of x's own type are used as they are if the codes, as decoded, are small enough.
  static constexpr bool kKeepsScales =
      kScaleType == kOperands.x && !kHasTwoLevels &&
      (X::kIsHalf ? Codes::kIsInteger : kSafeExponent == top_scale_exponent(kScaleType));
  static constexpr int kTopExponent = kKeepsScales ? top_scale_exponent(kScaleType) : kSafeExponent;
  // Codes are first multiplied by 2 to this power. For integers in fp16 that keeps the product
  // with a scale out of the subnormals; without scales it stands in for them.
  static constexpr int kLift =
      X::kIsHalf && Codes::kIsInteger ? X::kBias : (kScalesWeights ? 0 : kTopExponent);
  static constexpr bool kSplitsScales = kScalesWeights && splits_scales(kOperands);
  // These take a stored scale to x's type, and a weight to the unit of the even or odd channel.
  static constexpr float kScaleFactor = power_of_two(kTopExponent - top_scale_exponent(kScaleType) -
                                                     multiplier_exponent(kOperands.format));
  static constexpr float kEvenStep = power_of_two(Codes::kExponent + kLift);
  static constexpr float kOddStep = kEvenStep * power_of_two(Codes::kOddShift);
  // The middle code is a power of two, so its product with a scale is exact, and
  // code * scale - middle * scale is a single instruction.
  static constexpr bool kFuses = Codes::kIsInteger && kZeroPointType == Element::kNone &&
                                 kScalesWeights && kLift == 0 && !kSplitsScales;

 public:
  NEEDLEFISH_DEVICE static float unit(int channel) {
    constexpr float kEven =
        power_of_two(-Codes::kExponent - kLift - (kScalesWeights ? kTopExponent : 0));
    constexpr float kOdd = kEven * power_of_two(-Codes::kOddShift);
    return channel == 0 ? kEven : kOdd;
  }

  NEEDLEFISH_DEVICE void start(const LinearArguments& /*args*/, int /*channel*/, int /*expert*/) {}

  NEEDLEFISH_DEVICE void load(const View& view, int step, int slab = 0) {
    if (step % kLoadSteps == 0) codes_ = view.codes(step, slab);
    if constexpr (kHasTwoLevels) {
      if (step == 0) factors_ = rescale(view.factors(slab));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = (2 * step + half) / kSlotHalves;
      slots_[half] =
          (2 * step + half) % kSlotHalves != 0 ? slots_[1 - half] : load_slot(view, slot, slab);
    }
  }

  // A PairTable may stand in for the codec.
  template <class Pairs = Codes>
  NEEDLEFISH_DEVICE Fragment decode(int step) const {
    const auto [words] = codes_.of_step(step);
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment.word[i] = weights(Pairs::pair(words, i), slots_[i / 2], register_channel(i)).bits;
    }
    return fragment;
  }

  NEEDLEFISH_DEVICE float2 accumulator_scales() const { return slots_[0].accumulator_scales; }

 private:
  struct Slot {
    float2 accumulator_scales;
    // Each pair holds the even channel's value in its low half, and the odd one's in its high half.
    X scales;
    X remainders;
    X offsets;
    X fractions;
  };

  NEEDLEFISH_DEVICE static float rescale(Stored<kScaleType> scales, int channel) {
    return scales.get(channel) * kScaleFactor;
  }

  NEEDLEFISH_DEVICE static ScalesAndMinimums rescale(ScalesAndMinimums stored) {
    return stored * ScalesAndMinimums{{kScaleFactor, kScaleFactor},
                                      {kScaleFactor * kEvenStep, kScaleFactor * kOddStep}};
  }

  NEEDLEFISH_DEVICE static Slot with_scales(Stored<kScaleType> scales) {
    Slot slot{};
    if constexpr (kScaling == Scaling::kOnAccumulators) {
      slot.accumulator_scales = normal_scales(scales);
    } else if constexpr (kKeepsScales) {
      slot.scales = {scales.bits.word[0]};
    } else if constexpr (kScaleType == Element::kFloat8E4M3) {
      constexpr int kExponent =
          kTopExponent - top_scale_exponent(kScaleType) - kWidenedFp8Exponent<kOperands.x>;
      // The factor is applied in two parts, because bf16 cannot hold it whole.
      constexpr int kFirst = smaller(kExponent, X::kBias);
      slot.scales = widen_fp8<kOperands.x>(scales.bits.word[0], 0, 1) * X::two_to_the(kFirst);
      if constexpr (kExponent > kFirst)
        slot.scales = slot.scales * X::two_to_the(kExponent - kFirst);
    } else if constexpr (kScaleType == Element::kFloat8E8M0 && !X::kIsHalf) {
      slot.scales = {permute_bytes(scales.bits.word[0], 0x4140) << X::kMantissaBits};
    } else if constexpr (kScalesWeights) {
      const float even = rescale(scales, 0);
      const float odd = rescale(scales, 1);
      slot.scales = X::round(even, odd);
      if constexpr (kSplitsScales) {
        slot.remainders = X::round(even - slot.scales.get(0), odd - slot.scales.get(1));
      }
    }
    return slot;
  }

  NEEDLEFISH_DEVICE Slot load_slot(const View& view, int index, int slab) const {
    if constexpr (kHasTwoLevels) {
      const ScalesAndMinimums products = factors_ * view.multipliers(index, slab);
      const X scales = X::round(products.scales.x, products.scales.y);
      return centred_on({.scales = scales, .fractions = middle_weights(products)});
    } else {
      const Stored<kScaleType> scales = view.scales(index, slab);
      return make_slot(scales, view.zero_points(index, slab));
    }
  }

  NEEDLEFISH_DEVICE static X middle_weights(ScalesAndMinimums rescaled) {
    return X::round(fmaf(rescaled.scales.x, kMiddleCode * kEvenStep, rescaled.minimums.x),
                    fmaf(rescaled.scales.y, kMiddleCode * kOddStep, rescaled.minimums.y));
  }

  NEEDLEFISH_DEVICE static Slot make_slot(Stored<kScaleType> scales,
                                          Stored<kZeroPointType> zero_points) {
    Slot slot = with_scales(scales);
    if constexpr (kZeroPointType == Element::kUInt8) {
      return centred_on(slot, zero_points.byte(0), zero_points.byte(1));
    } else if constexpr (kOperands.format.has_minimums) {
      slot.fractions = middle_weights(
          rescale({{scales.get(0), scales.get(1)}, {zero_points.get(0), zero_points.get(1)}}));
      return centred_on(slot);
    } else if constexpr (kFloatZeroPoints) {
      // The nearest code is subtracted exactly, and the rest is added after scaling.
      const u32 even = min(__float2uint_rn(zero_points.get(0)), kLargestCode);
      const u32 odd = min(__float2uint_rn(zero_points.get(1)), kLargestCode);
      slot.fractions = X::round(rescale(scales, 0) * kEvenStep * (even - zero_points.get(0)),
                                rescale(scales, 1) * kOddStep * (odd - zero_points.get(1)));
      return centred_on(slot, even, odd);
    } else {
      return centred_on(slot);
    }
  }

  NEEDLEFISH_DEVICE static Slot centred_on(Slot slot, u32 even = kMiddleCode,
                                           u32 odd = kMiddleCode) {
    if constexpr (Codes::kIsInteger) {
      // Zero points become negative subnormals, in the places that their channels' codes have.
      slot.offsets = {0x80008000u | even | odd << (16 + Codes::kOddShift)};
      if constexpr (kFuses) {
        slot.offsets = slot.offsets * slot.scales;
      } else if constexpr (kLift != 0) {
        slot.offsets = slot.offsets * X::two_to_the(kLift);
      }
    }
    return slot;
  }

  NEEDLEFISH_DEVICE static X weights(X codes, const Slot& slot, int channel) {
    const X scale = slot.scales.broadcast(channel);
    if constexpr (kFuses) return multiply_add(codes, scale, slot.offsets.broadcast(channel));

    X centred = codes;  // Centring and lifting are both exact.
    if constexpr (Codes::kIsInteger) {
      centred = multiply_add(codes, X::two_to_the(kLift), slot.offsets.broadcast(channel));
    } else if constexpr (kLift != 0) {
      centred = codes * X::two_to_the(kLift);
    }
    if constexpr (!kScalesWeights) return centred;

    X rest = kFloatZeroPoints ? slot.fractions.broadcast(channel) : X::negative_zero();
    if constexpr (kSplitsScales)
      rest = multiply_add(centred, slot.remainders.broadcast(channel), rest);
    return multiply_add(centred, scale, rest);
  }

  LoadedCodes<kOperands.format> codes_;
  ScalesAndMinimums factors_;  // With two levels of scales, these are the record's.
  Slot slots_[2] = {};         // [half of the step]
};

}  // namespace needlefish::kernels
