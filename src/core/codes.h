// The range of a weight element's codes, and the values that they stand for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "core/float_bits.h"
#include "needlefish/scheme.h"

namespace needlefish {

constexpr int largest_code(WeightElement element) { return (1 << code_bits(element)) - 1; }

constexpr int middle_code(WeightElement element) { return 1 << (code_bits(element) - 1); }

// The zero point of a scheme that stores none.
constexpr int implied_zero_point(WeightElement element) {
  return is_integer(element) ? middle_code(element) : 0;
}

// The code that stands for zero, in a scheme that stores no zero points.
constexpr int zero_code(WeightElement element) {
  const std::span values = traits_of(element).values;
  if (values.empty()) return implied_zero_point(element);
  return static_cast<int>(std::ranges::find(values, 0.0F) - values.begin());
}

// Whether an element's table has a value that is not a whole number of halves from -128 to 128.
// The product of such a value and a scale may need more bits than a float has.
constexpr bool has_fine_values(WeightElement element) {
  return std::ranges::any_of(traits_of(element).values, [](float value) {
    return value < -128 || value > 128 ||
           2 * value != static_cast<float>(static_cast<int>(2 * value));
  });
}

// The value of a code before any zero point or scale. The codes of kFloat are not bytes, so read
// them with load_scales().
inline float code_value(const ElementTraits& element, std::uint8_t code) {
  switch (element.kind) {
    case ElementKind::kE4m3:
      return e4m3_to_float(code);
    case ElementKind::kTable:
      return element.values[code];
    case ElementKind::kInteger:
    case ElementKind::kFloat:
      break;
  }
  return code;
}

static_assert(std::ranges::all_of(kWeightElements,
                                  [](WeightElement element) {
                                    const int bits = code_bits(element);
                                    return (bits >= 2 && bits <= 4) || bits == 8 ||
                                           traits_of(element).kind == ElementKind::kFloat;
                                  }),
              "A new width needs a place in bit_packing.cpp, cpu/panel.h and layout/record.h");

static_assert(std::ranges::all_of(kWeightElements,
                                  [](WeightElement element) {
                                    const ElementTraits traits = traits_of(element);
                                    return traits.kind != ElementKind::kTable ||
                                           (std::ssize(traits.values) == 1 << traits.bits &&
                                            zero_code(element) <= largest_code(element));
                                  }),
              "A table needs a value for each code, and 2:4 pruning needs one of them to be zero");

}  // namespace needlefish
