// Scales and zero points, between their stored types and float. No pointer here needs alignment.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/float_bits.h"
#include "core/superblocks.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

constexpr ScaleType scale_type_of(FloatType type) {
  if (type == FloatType::kFloat32) return ScaleType::kFloat32;
  return type == FloatType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16;
}

// `type` has 16 or 32 bits.
constexpr FloatType float_type_of(ScaleType type) {
  if (type == ScaleType::kFloat32) return FloatType::kFloat32;
  return type == ScaleType::kFloat16 ? FloatType::kFloat16 : FloatType::kBFloat16;
}

// The type of the scales, if the scheme allows only one.
constexpr std::optional<ScaleType> fixed_scale_type(const Scheme& scheme) {
  if (has_superblocks(scheme)) return ScaleType::kFloat32;
  if (scheme.weight != WeightElement::kFp4) return std::nullopt;
  return scheme == kNvfp4 ? ScaleType::kFloat8E4M3 : ScaleType::kFloat8E8M0;
}

// The bytes of one zero point.
constexpr int zero_point_size(const WeightInfo& info) {
  if (info.scheme.zero_points == ZeroPoints::kNone) return 0;
  return info.scheme.zero_points == ZeroPoints::kInteger ? 1 : size_of(info.scale_type);
}

inline float load_scale(const void* data, ScaleType type, std::int64_t index) {
  if (size_of(type) > 1) return load_float(data, float_type_of(type), index);
  const std::uint8_t bits = static_cast<const std::uint8_t*>(data)[index];
  return type == ScaleType::kFloat8E4M3 ? e4m3_to_float(bits) : e8m0_to_float(bits);
}

inline void store_scale(void* data, ScaleType type, std::int64_t index, float value) {
  if (size_of(type) > 1) return store_float(data, float_type_of(type), index, value);
  static_cast<std::uint8_t*>(data)[index] =
      type == ScaleType::kFloat8E4M3 ? float_to_e4m3(value) : float_to_e8m0(value);
}

// Consecutive elements, from `first`.
void load_scales(const void* data, ScaleType type, std::int64_t first, std::span<float> values);

// What is taken from the value of a code in each of a row's G groups, stored or not. With -min,
// these are the minimums.
void load_zero_points(const QuantizedView& weight, std::int64_t row, std::span<float> values);

}  // namespace needlefish
