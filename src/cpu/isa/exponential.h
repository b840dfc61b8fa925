// An exponential with no calls or branches, so that a loop over it vectorises. It is always
// inlined, since each instruction set compiles it with flags of its own.
#pragma once

#include <cstdint>
#include <numbers>

namespace needlefish::cpu {

// It is within two units in the last place wherever the result is normal, and overflows as exp
// does. Below -89 it gives exp(-89), and it takes NaN for an infinity.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr auto kLimit = __builtin_bit_cast(std::int32_t, 89.0F);
  const auto bits = __builtin_bit_cast(std::int32_t, x);
  const std::int32_t room = kLimit - (bits & 0x7FFFFFFF);
  x = __builtin_bit_cast(float, bits + (room & (room >> 31)));

  // x = n ln 2 + r. The first part of ln 2 has so few bits that its product with n is exact.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;

  // Taylor's series. The first term left out is below 2^-27.
  float series = 1.0F / 5040;
  constexpr float kCoefficients[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  for (const float coefficient : kCoefficients) series = series * r + coefficient;
  // 2^n may be out of float's range, so it is applied in two halves.
  const auto power =
      __builtin_bit_cast(std::int32_t, rounded) - __builtin_bit_cast(std::int32_t, kRounder);
  const std::int32_t half = power >> 1;
  return series * __builtin_bit_cast(float, (half + 127) << 23) *
         __builtin_bit_cast(float, (power - half + 127) << 23);
}

}  // namespace needlefish::cpu
