#include "edge/tokens.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/float_bits.h"
#include "cpu/tokens.h"

namespace needlefish::edge {
namespace {

constexpr float kLowest = -128;
constexpr float kHighest = 127;

Scale mark_as_nan(std::span<std::uint8_t> codes) {
  std::ranges::fill(codes, 0);
  return {std::numeric_limits<double>::quiet_NaN(), 0};
}

// Neither extreme is NaN.
Scale choose_scale(cpu::Extremes extremes, FloatType type) {
  const auto rounded = [type](float value) { return round_to(type, value); };
  const float scale =
      std::max(rounded(rounded(extremes.high - extremes.low) / (kHighest - kLowest)), 0x1p-23F);
  if (std::isinf(scale)) return {scale, 0};
  const float low = rounded(extremes.low / scale);
  const float high = rounded(extremes.high / scale);
  const bool from_low = rounded(rounded(kLowest + low) + rounded(kHighest + high)) > 0;
  const float zero_point = rounded(from_low ? kLowest - low : kHighest - high);
  return {scale,
          static_cast<std::int32_t>(std::nearbyint(std::clamp(zero_point, kLowest, kHighest)))};
}

}  // namespace

Scale quantize_per_token(std::span<const float> values, FloatType type,
                         std::span<std::uint8_t> codes) {
  const cpu::Extremes extremes = cpu::find_extremes(values);
  if (std::isnan(extremes.low) || std::isnan(extremes.high)) return mark_as_nan(codes);
  const Scale chosen = choose_scale(extremes, type);
  if (std::isinf(chosen.scale)) return mark_as_nan(codes);
  // Adding this rounds to an integer, and leaves that in the low bits.
  constexpr double kRounder = 0x1.8p52;
  const double inverse = 1 / chosen.scale;
  const double zero_point = chosen.zero_point;
  std::ranges::transform(values, codes.begin(), [=](float value) {
    const auto code = static_cast<std::int16_t>(
        std::bit_cast<std::uint64_t>(value * inverse + zero_point + kRounder));
    return static_cast<std::uint8_t>(std::clamp<std::int16_t>(code, -128, 127));
  });
  return chosen;
}

Scale quantize_per_tensor(std::span<const float> values, Scale given,
                          std::span<std::uint8_t> codes) {
  const cpu::Extremes extremes = cpu::find_extremes(values);
  const auto inverse = static_cast<float>(1 / given.scale);
  if (std::isnan(extremes.low * inverse) || std::isnan(extremes.high * inverse)) {
    return mark_as_nan(codes);
  }
  cpu::encode(values, layout::TokenCode::kInt8, inverse, given.zero_point, codes);
  return given;
}

}  // namespace needlefish::edge
