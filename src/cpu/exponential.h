// An exponential with no calls or branches, so that a loop over it vectorises.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <numbers>

namespace needlefish::cpu {

// It is within two units in the last place wherever the result is normal, and overflows as exp
// does. Below -89 it gives exp(-89), and it takes NaN for an infinity.
inline float exponential(float x) {
  constexpr auto kLimit = std::bit_cast<std::int32_t>(89.0F);
  const auto bits = std::bit_cast<std::int32_t>(x);
  const std::int32_t room = kLimit - (bits & 0x7FFFFFFF);
  x = std::bit_cast<float>(bits + (room & (room >> 31)));

  // x = n ln 2 + r. The first part of ln 2 has so few bits that its product with n is exact.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;

  // Taylor's series. The first term left out is below 2^-27.
  float series = 1.0F / 5040;
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + coefficient;
  }
  // 2^n may be out of float's range, so it is applied in two halves.
  const auto power = std::bit_cast<std::int32_t>(rounded) - std::bit_cast<std::int32_t>(kRounder);
  const auto two_to = [](std::int32_t e) { return std::bit_cast<float>((e + 127) << 23); };
  return series * two_to(power >> 1) * two_to(power - (power >> 1));
}

}  // namespace needlefish::cpu
