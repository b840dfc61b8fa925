// Conversions between float and narrower types on the host. Narrowing rounds to nearest even.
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
  // Just under half a step, and the last kept bit, so that a tie carries only into an odd number.
  const std::uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  // A NaN is made quiet, or one whose fraction is all in the dropped bits would become infinite.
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
    // Changes the bias, and rounds as for bfloat16. A carry may go on to infinity, as it should.
    narrow = (magnitude - ((127 - 15) << 23) + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | narrow);
}

// E4M3 has no infinity, and is NaN where all seven low bits are set. Moved up by 7 bits, it is the
// float16 of 2^-8 times its value.
inline float e4m3_to_float(std::uint8_t bits) {
  const int if_nan = (bits & 0x7F) == 0x7F ? 0x7E00 : 0;
  return 0x1p8F * float16_to_float(((bits & 0x80) << 8) | ((bits & 0x7F) << 7) | if_nan);
}

inline constexpr float kLargestE4m3 = 448;
inline constexpr float kLargestE2m1 = 6;

// Rounds to a small float that has no infinity, saturating at `largest`, which is one of its
// values. Selects with masks, as above.
template <int kExponentBits, int kFractionBits>
std::uint8_t float_to_small_float(float value, float largest) {
  constexpr int kDroppedBits = 23 - kFractionBits;
  constexpr std::int32_t kLeastNormal = (129 - (1 << (kExponentBits - 1))) << 23;
  const auto negative_part = [](std::int32_t number) { return number & (number >> 31); };
  const auto bits = std::bit_cast<std::uint32_t>(value);
  auto magnitude = static_cast<std::int32_t>(bits & 0x7FFFFFFF);
  magnitude += negative_part(std::bit_cast<std::int32_t>(largest) - magnitude);
  const std::int32_t binades = -negative_part(kLeastNormal - (magnitude & 0x7F800000));
  // Floats near `rounder` are as far apart as the small floats near the value, so the addition
  // rounds, and leaves in the low bits the number of those steps from zero.
  const std::int32_t rounder = kLeastNormal + binades + (kDroppedBits << 23);
  const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(rounder);
  const std::int32_t code =
      (binades >> kDroppedBits) + (std::bit_cast<std::int32_t>(sum) - rounder);
  return static_cast<std::uint8_t>(((bits >> 31) << (kExponentBits + kFractionBits)) | code);
}

inline std::uint8_t float_to_e4m3(float value, float largest = kLargestE4m3) {
  return float_to_small_float<4, 3>(value, largest);
}

inline std::uint8_t float_to_e2m1(float value, float largest = kLargestE2m1) {
  return float_to_small_float<2, 1>(value, largest);
}

// E8M0 is a float's exponent field, except that 0 stands for 2^-127 and 255 for NaN.
inline float e8m0_to_float(std::uint8_t bits) {
  const std::uint32_t top_fraction_bit = bits == 0 || bits == 0xFF ? 0x00400000 : 0;
  return std::bit_cast<float>((std::uint32_t{bits} << 23) | top_fraction_bit);
}

// `value` is a power of two, from 2^-127 up.
inline std::uint8_t float_to_e8m0(float value) {
  return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(value) >> 23);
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

inline float round_to(FloatType type, float value) {
  float stored = 0;
  store_float(&stored, type, 0, value);
  return load_float(&stored, type, 0);
}

// Elements first, first + stride, and so on. Vectorised when the stride is 1.
void load_floats(const void* data, FloatType type, std::int64_t first, std::int64_t stride,
                 std::span<float> values);
void store_floats(void* data, FloatType type, std::int64_t first, std::span<const float> values);

inline void load_row(const MatrixView& matrix, std::int64_t row, std::span<float> values) {
  load_floats(matrix.data, matrix.type, row * matrix.row_stride, matrix.column_stride, values);
}

// The least magnitude but zero, or infinity if there is none.
float least_bfloat16(const void* data, std::int64_t count);

}  // namespace needlefish
