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

// The code that stands for zero, or for the value nearest it, if the scheme stores no zero points.
constexpr int zero_code(WeightElement element) {
  const std::span values = traits_of(element).values;
  if (values.empty()) return implied_zero_point(element);
  const auto square = [](float value) { return value * value; };
  return static_cast<int>(std::ranges::min_element(values, {}, square) - values.begin());
}

constexpr bool has_zero(WeightElement element) {
  const std::span values = traits_of(element).values;
  return values.empty() || values[zero_code(element)] == 0;
}

// Whether a weight's zero_points are floats of its scales' type, as its minimums are too.
constexpr bool has_float_zero_points(const Scheme& scheme) {
  return scheme.zero_points == ZeroPoints::kFloat || scheme.zero_points == ZeroPoints::kMinimum;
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
                                    const ElementTraits traits = traits_of(element);
                                    return traits.kind != ElementKind::kTable ||
                                           (traits.bits == 4 && traits.values.size() == 16);
                                  }),
              "The decoders of tables take 4-bit codes, and a value for each");

}  // namespace needlefish
