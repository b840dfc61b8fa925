// Turns a record's codes into A fragments of a 16-bit type: (value - zero point) * scale, rounded
// once. With Scaling::kOnSums they come unscaled.
#pragma once

#include "kernels/codecs.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/record_place.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

template <Operands kOperands, Scaling kScaling>
class Decoder16 {
  static constexpr int kSlotSteps = record_steps(kOperands.format.code) / kOperands.format.slots;
  static constexpr Element kScaleType = kOperands.format.scale;
  static constexpr Element kZeroPointType = kOperands.format.zero_point;
  static constexpr int kLoadSteps = load_steps(kOperands.format.code);
  static constexpr int kStepWords = step_words(kOperands.format.code);
  static constexpr bool kScalesWeights = kScaling == Scaling::kInWeights;
  static constexpr bool kFloatZeroPoints = bytes_of(kZeroPointType) > 1;
  using X = Pair<kOperands.x>;
  using Codes = Codec<kOperands.format.code, kOperands.x>;
  static constexpr int kLargestCode = (1 << bits_of(kOperands.format.code)) - 1;

  // The exponent of a channel's largest scale, once in x's type. One short of the highest leaves
  // room for rounding. In bf16 unit() must also be 1 or more, or a tiny channel scale underflows.
  static constexpr int kSafeExponent =
      X::kIsHalf ? X::kBias - 1 : smaller(X::kBias - 1, -Codes::kExponent - Codes::kOddShift);
  // Stored scales of x's own type are used as they are if the codes, as decoded, are small enough.
  static constexpr bool kKeepsScales =
      kScaleType == kOperands.x &&
      (X::kIsHalf ? Codes::kIsInteger : kSafeExponent == top_scale_exponent(kScaleType));
  static constexpr int kTopExponent = kKeepsScales ? top_scale_exponent(kScaleType) : kSafeExponent;
  // Codes are first multiplied by 2 to this power. For integers in fp16 that keeps the product
  // with a scale out of the subnormals; without scales it stands in for them.
  static constexpr int kLift =
      X::kIsHalf && Codes::kIsInteger ? X::kBias : (kScalesWeights ? 0 : kTopExponent);
  static constexpr bool kSplitsScales = kScalesWeights && splits_scales(kOperands);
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

  NEEDLEFISH_DEVICE void start(const LinearArguments& /*args*/, int /*channel*/) {}

  NEEDLEFISH_DEVICE void load(const RecordPlace<kOperands.format>& place, int step, int slab = 0) {
    if (step % kLoadSteps == 0) codes_ = place.codes(step, slab);
    if (step % kSlotSteps == 0) {
      const int slot = step / kSlotSteps;
      set_slot(place.scales(slot, slab), place.zero_points(slot, slab));
    }
  }

  NEEDLEFISH_DEVICE Fragment decode(int step) const {
    const u32* const words = codes_.word + step % kLoadSteps * kStepWords;
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment.word[i] = weights(Codes::pair(words, i), register_channel(i)).bits;
    }
    return fragment;
  }

  NEEDLEFISH_DEVICE float2 sum_scales() const { return sum_scales_; }

 private:
  NEEDLEFISH_DEVICE static float rescale(Stored<kScaleType> scales, int channel) {
    constexpr float kFactor = power_of_two(kTopExponent - top_scale_exponent(kScaleType));
    return scales.get(channel) * kFactor;
  }

  NEEDLEFISH_DEVICE void set_scales(Stored<kScaleType> scales) {
    if constexpr (kScaling == Scaling::kOnSums) {
      sum_scales_ = normal_scales(scales);
    } else if constexpr (kKeepsScales) {
      scales_ = {scales.bits.word[0]};
    } else if constexpr (kScaleType == Element::kFloat8E4M3) {
      constexpr int kExponent =
          kTopExponent - top_scale_exponent(kScaleType) - kWidenedFp8Exponent<kOperands.x>;
      constexpr int kFirst = smaller(kExponent, X::kBias);  // bf16 cannot hold it whole.
      scales_ = widen_fp8<kOperands.x>(scales.bits.word[0], 0, 1) * X::two_to_the(kFirst);
      if constexpr (kExponent > kFirst) scales_ = scales_ * X::two_to_the(kExponent - kFirst);
    } else if constexpr (kScaleType == Element::kFloat8E8M0 && !X::kIsHalf) {
      scales_ = {permute_bytes(scales.bits.word[0], 0x4140) << X::kMantissaBits};
    } else if constexpr (kScalesWeights) {
      const float even = rescale(scales, 0);
      const float odd = rescale(scales, 1);
      scales_ = X::round(even, odd);
      if constexpr (kSplitsScales) {
        remainders_ = X::round(even - scales_.get(0), odd - scales_.get(1));
      }
    }
  }

  NEEDLEFISH_DEVICE void set_slot(Stored<kScaleType> scales, Stored<kZeroPointType> zero_points) {
    set_scales(scales);
    if constexpr (Codes::kIsInteger) {
      u32 even = (kLargestCode + 1) / 2;
      u32 odd = even;
      if constexpr (kZeroPointType == Element::kUInt8) {
        even = zero_points.byte(0);
        odd = zero_points.byte(1);
      } else if constexpr (kFloatZeroPoints) {
        // The nearest code is subtracted exactly, and the rest is added after scaling.
        constexpr float kEven = power_of_two(Codes::kExponent + kLift);
        constexpr float kOdd = kEven * power_of_two(Codes::kOddShift);
        even = min(__float2uint_rn(zero_points.get(0)), kLargestCode);
        odd = min(__float2uint_rn(zero_points.get(1)), kLargestCode);
        fractions_ = X::round(rescale(scales, 0) * kEven * (even - zero_points.get(0)),
                              rescale(scales, 1) * kOdd * (odd - zero_points.get(1)));
      }
      // Zero points become negative subnormals, in the places that their channels' codes have.
      offsets_ = {0x80008000u | even | odd << (16 + Codes::kOddShift)};
      if constexpr (kFuses) {
        offsets_ = offsets_ * scales_;
      } else if constexpr (kLift != 0) {
        offsets_ = offsets_ * X::two_to_the(kLift);
      }
    }
  }

  NEEDLEFISH_DEVICE X weights(X codes, int channel) const {
    const X scale = scales_.broadcast(channel);
    if constexpr (kFuses) return multiply_add(codes, scale, offsets_.broadcast(channel));

    X centred = codes;  // Exact, as is the lift.
    if constexpr (Codes::kIsInteger) {
      centred = multiply_add(codes, X::two_to_the(kLift), offsets_.broadcast(channel));
    } else if constexpr (kLift != 0) {
      centred = codes * X::two_to_the(kLift);
    }
    if constexpr (!kScalesWeights) return centred;

    X rest = kFloatZeroPoints ? fractions_.broadcast(channel) : X::negative_zero();
    if constexpr (kSplitsScales) rest = multiply_add(centred, remainders_.broadcast(channel), rest);
    return multiply_add(centred, scale, rest);
  }

  Words<kLoadBytes> codes_;
  float2 sum_scales_{};
  // Each holds the even channel's value in its low half, and the odd one's in its high half.
  X scales_{};
  X remainders_{};
  X offsets_{};
  X fractions_{};
};

}  // namespace needlefish::kernels
