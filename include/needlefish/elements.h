// The number formats of weights and activations. An element is a format, and a code is the bits of
// one number in it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace needlefish {

enum class WeightElement : std::uint8_t {
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt8,
  kFp8,
  kFp4,
  kNf4,
  kIq4,
  kBnbFp4,
  kFloat
};

// How a code gives its value.
enum class ElementKind : std::uint8_t {
  kInteger,  // The code is an unsigned integer, from which a zero point is subtracted.
  kE4m3,     // The code is the bits of an FP8 E4M3, and is never one of its two NaNs.
  kTable,    // The code is an index into the element's values.
  kFloat,    // The weight is not quantised: its codes are floats of the scales' type.
};

struct ElementTraits {
  std::string_view spelling;  // The start of a scheme's text.
  int bits = 0;
  ElementKind kind = ElementKind::kInteger;
  std::span<const float> values{};  // One for each code of a kTable.
};

// The values of FP4 E2M1, whose bit 3 is the sign.
inline constexpr std::array<float, 16> kFp4Values = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                     -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// QLoRA's NormalFloat, whose values are quantiles of the normal distribution.
inline constexpr std::array<float, 16> kNf4Values = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

// The values of GGUF's IQ4_NL and IQ4_XS. None of them is zero.
inline constexpr std::array<float, 16> kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};

// The FP4 of bitsandbytes differs from E2M1 in its order, its unit and its least magnitude.
inline constexpr std::array<float, 16> kBnbFp4Values = {
    0.0F,  1 / 192.0F,  8 / 12.0F,  1,  4 / 12.0F,  0.5F,  2 / 12.0F,  0.25F,
    -0.0F, -1 / 192.0F, -8 / 12.0F, -1, -4 / 12.0F, -0.5F, -2 / 12.0F, -0.25F};

// The table of weight elements. A number that names no element gets a row with no bits.
constexpr ElementTraits traits_of(WeightElement element) {
  // clang-format off
  switch (element) {
    case WeightElement::kInt2:   return {"w2",    2,  ElementKind::kInteger};
    case WeightElement::kInt3:   return {"w3",    3,  ElementKind::kInteger};
    case WeightElement::kInt4:   return {"w4",    4,  ElementKind::kInteger};
    case WeightElement::kInt5:   return {"w5",    5,  ElementKind::kInteger};
    case WeightElement::kInt6:   return {"w6",    6,  ElementKind::kInteger};
    case WeightElement::kInt8:   return {"w8",    8,  ElementKind::kInteger};
    case WeightElement::kFp8:    return {"wfp8",  8,  ElementKind::kE4m3};
    case WeightElement::kFp4:    return {"wfp4",  4,  ElementKind::kTable, kFp4Values};
    case WeightElement::kNf4:    return {"wnf4",  4,  ElementKind::kTable, kNf4Values};
    case WeightElement::kIq4:    return {"wiq4",  4,  ElementKind::kTable, kIq4Values};
    case WeightElement::kBnbFp4: return {"wbfp4", 4,  ElementKind::kTable, kBnbFp4Values};
    case WeightElement::kFloat:  return {"w16",   16, ElementKind::kFloat};
  }
  // clang-format on
  return {};
}

// The width of a code as the scheme spells it, which is 16 for every type of kFloat.
constexpr int code_bits(WeightElement element) { return traits_of(element).bits; }

constexpr bool is_integer(WeightElement element) {
  return traits_of(element).kind == ElementKind::kInteger;
}

// Every weight element, in the order of the enumeration.
inline constexpr auto kWeightElements = [] {
  constexpr int kCount = [] {
    int count = 0;
    while (code_bits(static_cast<WeightElement>(count)) != 0) ++count;
    return count;
  }();
  std::array<WeightElement, kCount> elements{};
  for (int i = 0; i < kCount; ++i) elements[i] = static_cast<WeightElement>(i);
  return elements;
}();

// kFloat leaves x in its own type. The codes of the others take a byte each, which holds a signed
// integer or the bits of an E4M3.
enum class ActivationElement : std::uint8_t { kFloat, kInt4, kInt8, kFp8 };

constexpr bool is_integer(ActivationElement element) {
  return element == ActivationElement::kInt4 || element == ActivationElement::kInt8;
}

}  // namespace needlefish
