// Conversions between float and the 16-bit types on the host. Narrowing rounds to nearest even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "needlefish/tensor.h"

namespace needlefish {

inline float bfloat16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const std::uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return static_cast<std::uint16_t>((is_nan ? bits | 0x00400000 : rounded) >> 16);
}

// Selects with masks, so that loops over it vectorise, and makes no subnormal float on the way, so
// that a caller's flush-to-zero mode changes nothing.
inline float float16_to_float(std::uint16_t bits) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t if_special = 0U - static_cast<std::uint32_t>(magnitude >= 0x7C00);
  const std::uint32_t if_subnormal = 0U - static_cast<std::uint32_t>(magnitude < 0x0400);
  const std::uint32_t normal = (magnitude << 13) + kRebias + (if_special & kRebias);
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(bits & 0x03FF) * 0x1p-24F);
  return std::bit_cast<float>(((bits & 0x8000U) << 16) | (if_subnormal & subnormal) |
                              (~if_subnormal & normal));
}

inline std::uint16_t float_to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  std::uint32_t narrow = 0;
  if (magnitude >= std::bit_cast<std::uint32_t>(0x1p16F)) {
    narrow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as float16 subnormals are, so the addition rounds.
    narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
             std::bit_cast<std::uint32_t>(0.5F);
  } else {
    narrow = (magnitude - ((127 - 15) << 23) + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | narrow);
}

// `data` needs no alignment, here or below.
inline float load_float(const void* data, FloatType type, std::int64_t index) {
  const std::byte* const source = static_cast<const std::byte*>(data) + index * size_of(type);
  if (type == FloatType::kFloat32) {
    float value = 0;
    std::memcpy(&value, source, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, source, sizeof bits);
  return type == FloatType::kFloat16 ? float16_to_float(bits) : bfloat16_to_float(bits);
}

inline void store_float(void* data, FloatType type, std::int64_t index, float value) {
  std::byte* const target = static_cast<std::byte*>(data) + index * size_of(type);
  if (type == FloatType::kFloat32) {
    std::memcpy(target, &value, sizeof value);
    return;
  }
  const std::uint16_t bits =
      type == FloatType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
  std::memcpy(target, &bits, sizeof bits);
}

// Elements first, first + stride, and so on. Vectorised when the stride is 1.
void load_floats(const void* data, FloatType type, std::int64_t first, std::int64_t stride,
                 std::span<float> values);
void store_floats(void* data, FloatType type, std::int64_t first, std::span<const float> values);

}  // namespace needlefish
