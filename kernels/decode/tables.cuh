// Looks 4-bit codes up in a table of any 16 values, such as NF4's.
#pragma once

#include "kernels/ptx/pair.cuh"

namespace needlefish::kernels {

// A kernel's source defines this for its format's table, with the values of elements.h in
// `static constexpr float kValues[16]`.
template <int kTable>
struct Table;

// A table's values are used times 2 to this power, which takes the largest magnitude to 1 or below.
template <int kTable>
constexpr int table_exponent() {
  int exponent = 0;
  for (const float value : Table<kTable>::kValues) {
    while (larger(value, -value) * power_of_two(exponent) > 1) --exponent;
  }
  return exponent;
}

// The exact value of a code, for kernels whose speed does not depend on it.
template <int kTable, int kFirst = 0>
NEEDLEFISH_DEVICE float table_value(int code) {
  constexpr float kValue = Table<kTable>::kValues[kFirst];
  if constexpr (kFirst == 15) {
    return kValue;
  } else {
    return code == kFirst ? kValue : table_value<kTable, kFirst + 1>(code);
  }
}

// The bits of the 16-bit float that is nearest to a value, which is zero or a normal one below 2.
template <Element kType>
constexpr u32 nearest_bits(float value) {
  if (value == 0) return 0;
  double size = larger(value, -value);
  int exponent = Pair<kType>::kBias;
  for (; size < 1; size *= 2) --exponent;
  constexpr int kBits = Pair<kType>::kMantissaBits;
  const auto mantissa = static_cast<u32>((size - 1) * (1 << kBits) + 0.5);  // It may carry.
  return (value < 0 ? 0x8000 : 0) + (exponent << kBits) + mantissa;
}

// One byte of each of the values, as they are in x's type.
struct BytePlane {
  u32 word[4];
};

template <int kTable, Element kType>
constexpr BytePlane byte_plane(int byte) {
  BytePlane plane{};
  for (int code = 0; code < 16; ++code) {
    const float value = Table<kTable>::kValues[code] * power_of_two(table_exponent<kTable>());
    plane.word[code / 4] |= (nearest_bits<kType>(value) >> 8 * byte & 0xff) << code % 4 * 8;
  }
  return plane;
}

// The prmt instruction looks four codes up in 8 bytes, so two cover a plane. A third picks between
// their results, by each code's highest bit. The codes are in one half of the word.
NEEDLEFISH_DEVICE u32 look_up_bytes(BytePlane plane, u32 codes, int half) {
  u32 selectors = codes & 0x77777777;
  u32 picks = (codes >> 1 & 0x44444444) | in_register(0x32103210);
  asm("" : "+r"(selectors), "+r"(picks));  // Without this, each half would be masked by itself.
  const auto look_up = [&](int first) {
    return permute_bytes(in_register(plane.word[first]), plane.word[first + 1],
                         selectors >> 16 * half);
  };
  return permute_bytes(look_up(0), look_up(2), picks >> 16 * half);
}

}  // namespace needlefish::kernels
