// The range of a weight element's codes, and what they stand for.
#pragma once

#include <array>
#include <cstdint>

#include "core/float_bits.h"
#include "needlefish/scheme.h"

namespace needlefish {

constexpr int largest_code(WeightElement element) { return (1 << code_bits(element)) - 1; }

// The zero point of an integer scheme that stores none.
constexpr int middle_code(WeightElement element) { return 1 << (code_bits(element) - 1); }

// The code that stands for zero when a scheme stores no zero points.
constexpr int zero_code(WeightElement element) {
  return is_integer(element) ? middle_code(element) : 0;
}

// Bit 3 of an E2M1 code is its sign.
inline constexpr std::array<float, 16> kFp4Values = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                     -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// Before any zero point or scale.
inline float code_value(WeightElement element, std::uint8_t code) {
  if (element == WeightElement::kFp8) return e4m3_to_float(code);
  return element == WeightElement::kFp4 ? kFp4Values[code & 0xF] : static_cast<float>(code);
}

}  // namespace needlefish
