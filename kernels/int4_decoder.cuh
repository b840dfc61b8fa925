// Turns words of 4-bit codes into A fragments of x's type.
//
// A masked nibble, read as a float, is already a subnormal in proportion to its code: i * 2^-133 in
// bf16, i * 2^-24 in fp16. That holds for both nibbles of a byte, so a word needs one shift and
// four masks. The upper nibbles, which are a lane's odd channel, come out 16 times too large. All
// these powers of two wait for the epilogue, and each weight is rounded exactly once.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/kernel_config.h"
#include "layout/record.h"

namespace needlefish::kernels {

template <Operands kOperands>
class Int4Decoder {
  static constexpr Element kScaleType = kOperands.format.scale;
  static constexpr bool kHasScales = kScaleType != Element::kNone;
  static constexpr bool kHasZeroPoints = kOperands.format.zero_points;
  using X = Pair<kOperands.x>;

  // The exponent of a channel's largest scale, once in x's type. From another type it is one short
  // of the highest, so that rounding cannot overflow.
  static constexpr int kTopExponent =
      kScaleType == kOperands.x ? top_scale_exponent(kScaleType) : X::kBias - 1;
  // Codes are multiplied by 2 to this power as the zero point is subtracted. In fp16 that keeps
  // the product with a scale out of the subnormals; without scales it stands in for them.
  static constexpr int kLift = X::kIsHalf ? X::kBias : (kHasScales ? 0 : kTopExponent);
  // A scale with more bits than x's type is the sum of two values of that type.
  static constexpr bool kSplitsScales =
      kScaleType == Element::kFloat32 || (kScaleType == Element::kFloat16 && !X::kIsHalf);
  // 8 * scale is exact, so code * scale - 8 * scale is a single instruction.
  static constexpr bool kFuses = kHasScales && kLift == 0 && !kSplitsScales && !kHasZeroPoints;

 public:
  static constexpr int kSlots = kOperands.format.slots;
  static constexpr int kSlotSteps = kRecordSteps / kSlots;

  // What a record stores for one slot of a lane's two channels.
  struct Slot {
    Words<larger(2 * bytes_of(kScaleType), 4)> scales;
    Words<2> zero_points;
  };

  // The lane's even channel is `channel`, and then `slabs` further on.
  NEEDLEFISH_DEVICE static Slot load_slot(SharedBytes record, int channel, int slot,
                                          int slabs = 0) {
    constexpr int kScaleBytes = bytes_of(kScaleType);
    constexpr RecordFormat kFormat = kOperands.format;
    Slot stored{};
    if constexpr (kHasScales) {
      stored.scales =
          (record + channel * kScaleBytes)
              .load<2 * kScaleBytes>(scale_offset(kFormat, slot, slabs * kSlabChannels));
    }
    if constexpr (kHasZeroPoints) {
      stored.zero_points =
          (record + channel).load<2>(zero_point_offset(kFormat, slot, slabs * kSlabChannels));
    }
    return stored;
  }

  // What the sums of a lane's even or odd channel are multiplied by, beside the channel scale.
  NEEDLEFISH_DEVICE static float unit(int channel) {
    constexpr float kEven =
        power_of_two(-X::kIntegerExponent - kLift - (kHasScales ? kTopExponent : 0));
    return channel == 0 ? kEven : kEven / 16;
  }

  NEEDLEFISH_DEVICE void set_slot(const Slot& stored) {
    if constexpr (kScaleType == kOperands.x) {
      scales_ = {stored.scales.word[0]};
    } else if constexpr (kHasScales) {
      const float even = rescale(stored, 0);
      const float odd = rescale(stored, 1);
      scales_ = X::round(even, odd);
      if constexpr (kSplitsScales) {
        remainders_ = X::round(even - scales_.get(0), odd - scales_.get(1));
      }
    }
    // Zero points become negative subnormals, in the places that their channels' codes have.
    const u32 bytes = kHasZeroPoints ? stored.zero_points.word[0] : 0x0808;
    offsets_ = {0x80008000u | (bytes & 0x000f) | (bytes & 0x0f00) << 12};
    if constexpr (kFuses) {
      offsets_ = offsets_ * scales_;
    } else if constexpr (kLift != 0) {
      offsets_ = offsets_ * X::two_to_the(kLift);
    }
  }

  NEEDLEFISH_DEVICE Fragment decode(u32 word) const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = nibble_channel(i);
      const X codes{word >> i / 2 * 8 & 0x000f000fu << 4 * channel};
      fragment.word[i] = weights(codes, channel).bits;
    }
    return fragment;
  }

 private:
  NEEDLEFISH_DEVICE static float rescale(const Slot& stored, int channel) {
    constexpr float kFactor = power_of_two(kTopExponent - top_scale_exponent(kScaleType));
    if constexpr (kScaleType == Element::kFloat32) {
      return __uint_as_float(stored.scales.word[channel]) * kFactor;
    } else {
      return Pair<kScaleType>{stored.scales.word[0]}.get(channel) * kFactor;
    }
  }

  NEEDLEFISH_DEVICE X weights(X codes, int channel) const {
    const X offset = offsets_.broadcast(channel);
    if constexpr (kFuses) return multiply_add(codes, scales_.broadcast(channel), offset);
    const X centred = multiply_add(codes, X::two_to_the(kLift), offset);  // Exact.
    if constexpr (kSplitsScales) {
      return multiply_add(centred, scales_.broadcast(channel),
                          centred * remainders_.broadcast(channel));
    }
    return kHasScales ? centred * scales_.broadcast(channel) : centred;
  }

  // Each holds the even channel's value in its low half, and the odd one's in its high half.
  X scales_{};
  X remainders_{};
  X offsets_{};
};

}  // namespace needlefish::kernels
