// Arithmetic on two 16-bit floats in one register. Subnormals are kept, at full speed.
#pragma once

#include "kernels/ptx/common.cuh"

namespace needlefish::kernels {

template <Element kType>
struct Pair {
  static_assert(bytes_of(kType) == 2);
  static constexpr bool kIsHalf = kType == Element::kFloat16;
  static constexpr int kMantissaBits = kIsHalf ? 10 : 7;
  static constexpr int kBias = kIsHalf ? 15 : 127;
  // Read as a float, a small integer i is i times 2 to this power.
  static constexpr int kIntegerExponent = 1 - kBias - kMantissaBits;

  u32 bits;

  NEEDLEFISH_DEVICE static Pair round(float low, float high) {
    Pair pair;
    if constexpr (kIsHalf) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    }
    return pair;
  }

  NEEDLEFISH_DEVICE static Pair two_to_the(int exponent) {
    return {static_cast<u32>((exponent + kBias) << kMantissaBits) * 0x10001u};
  }

  // Adding it changes nothing, not even the sign of a zero.
  NEEDLEFISH_DEVICE static Pair negative_zero() { return {0x80008000u}; }

  NEEDLEFISH_DEVICE float get(int half) const {
    if constexpr (kIsHalf) {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits >> 16 * half)));
      return value;
    } else {
      return __uint_as_float(half == 0 ? bits << 16 : bits & 0xffff0000u);
    }
  }

  // The result has one half in both places. Written as a move, it folds into the instruction that
  // uses it.
  NEEDLEFISH_DEVICE Pair broadcast(int half) const {
    Pair pair;
    if (half == 0) {
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }"
          : "=r"(pair.bits)
          : "r"(bits));
    } else {
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }"
          : "=r"(pair.bits)
          : "r"(bits));
    }
    return pair;
  }

  NEEDLEFISH_DEVICE friend Pair multiply_add(Pair a, Pair b, Pair c) {
    Pair d;
    if constexpr (kIsHalf) {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    }
    return d;
  }

  // These two keep a NaN.
  NEEDLEFISH_DEVICE friend Pair lower(Pair a, Pair b) {
    if constexpr (kIsHalf) {
      asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
    } else {
      asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
    }
    return a;
  }

  NEEDLEFISH_DEVICE friend Pair higher(Pair a, Pair b) {
    if constexpr (kIsHalf) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
    }
    return a;
  }

  // Ampere has no bf16 multiplication.
  NEEDLEFISH_DEVICE friend Pair operator*(Pair a, Pair b) {
    return multiply_add(a, b, negative_zero());
  }
};

}  // namespace needlefish::kernels
