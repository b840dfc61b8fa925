// Conversions to and from FP8 E4M3.
#pragma once

#include "kernels/ptx/pair.cuh"

namespace needlefish::kernels {

inline constexpr bool kHasFp8 = __CUDA_ARCH__ >= 890;

// A narrow float's exponent and mantissa go on either side of the wide type's binary point. That is
// exact, for subnormals too, and leaves a factor of 2 to the difference between the biases.
template <Element kType>
inline constexpr int kWidenedFp8Exponent = 7 - Pair<kType>::kBias;

// Bytes `low` and `high` of the word become the two halves of the result.
template <Element kType>
NEEDLEFISH_DEVICE Pair<kType> widen_fp8(u32 word, int low, int high) {
  constexpr int kShift = Pair<kType>::kMantissaBits - 3;
  // Each byte gets its sign repeated above it, so the shift leaves a copy in bit 15.
  const u32 extended = permute_bytes(word, 0x8080 + 0x0011 * low + 0x1100 * high);
  return {extended << kShift & (0x80008000u | 0x007f007fu << kShift)};
}

// widen_fp8() reads a NaN as 480, one step above the largest value. Only that overflows in this
// product, and infinity times zero is NaN.
NEEDLEFISH_DEVICE Pair<Element::kFloat16> keeping_nans(Pair<Element::kFloat16> widened) {
  using Half = Pair<Element::kFloat16>;
  constexpr u32 kFactor = 0x78807880;  // 36864, twice.
  return multiply_add(widened * Half{kFactor}, Half{0}, widened);
}

// Rounds to nearest, and saturates. Four values make a word, from its low byte up.
NEEDLEFISH_DEVICE u32 round_to_fp8(float4 values) {
  u32 word = 0;
  if constexpr (kHasFp8) {
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  } else {
    const auto code = [](float value) {
      const float size = fminf(fabsf(value), 448);
      // Adding this constant rounds `size` to just the bits that E4M3 has.
      const float rounder =
          __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-6f) * 0x1p20f) >> 23 << 23);
      const float rounded = size + rounder - rounder;
      return __float_as_uint(rounded * 0x1p-120f) >> 20 | (__float_as_uint(value) >> 24 & 0x80);
    };
    word = code(values.x) | code(values.y) << 8 | code(values.z) << 16 | code(values.w) << 24;
  }
  return word;
}

}  // namespace needlefish::kernels
