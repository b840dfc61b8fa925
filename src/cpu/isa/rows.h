// The kernels of row_kernels.h, as plain loops that the compiler vectorises for each instruction
// set. `Local` has internal linkage, for the reason that float_kernels.h gives.
#pragma once

#include <cstdint>
#include <numbers>

#include "cpu/isa/exponential.h"
#include "cpu/row_kernels.h"

namespace needlefish::cpu {

template <typename Local>
class RowKernelsOf {
 public:
  static constexpr RowKernels table() { return {find_extremes, encode, scale, activate}; }

 private:
  static float smaller(float value, float limit) { return limit < value ? limit : value; }
  static float larger(float value, float limit) { return value < limit ? limit : value; }
  static float within(float value, float limit) { return smaller(larger(value, -limit), limit); }

  // Read as signed, the greatest bits are those of the highest float, and read as unsigned, those
  // of the lowest. A NaN lies beyond the infinity of its sign.
  static Extremes find_extremes(const float* values, std::int64_t count) {
    auto low = __builtin_bit_cast(std::uint32_t, -0.0F);
    std::int32_t high = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const auto bits = __builtin_bit_cast(std::uint32_t, values[i]);
      const auto signed_bits = static_cast<std::int32_t>(bits);
      low = low < bits ? bits : low;
      high = high < signed_bits ? signed_bits : high;
    }
    return {__builtin_bit_cast(float, low), __builtin_bit_cast(float, high)};
  }

  static void encode(const float* values, std::int64_t count, IntegerCodes rule,
                     std::uint8_t* codes) {
    // Floats near this are 1 apart, so adding it rounds, and leaves the integer in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    const float origin = kRounder - static_cast<float>(rule.zero_point);
    const float lowest = origin + rule.lowest;
    const float highest = origin + rule.highest;
    for (std::int64_t i = 0; i < count; ++i) {
      const float held = smaller(larger(values[i] * rule.inverse + kRounder, lowest), highest);
      codes[i] =
          static_cast<std::uint8_t>(__builtin_bit_cast(std::uint32_t, held) + rule.zero_point);
    }
  }

  static void scale(const float* sums, std::int64_t rows, const float* token_scales,
                    const float* bias, OutputRows to) {
    for (std::int64_t row = 0; row < rows; ++row, sums += kPanelChannels) {
      float results[kPanelChannels];  // In place, the loop would not vectorise.
      for (std::int64_t i = 0; i < kPanelChannels; ++i) {
        results[i] = sums[i] * token_scales[row] + bias[i];
      }
      __builtin_memcpy(to.first + row * to.stride, results, sizeof results);
    }
  }

  // NaN passes through each of these.

  static float relu(float value) { return larger(value, 0); }

  static float squared_relu(float value) { return value < 0 ? 0 : value * value; }

  [[gnu::always_inline]] static float times_sigmoid(float value, float argument) {
    return value / (1 + exponential(-argument));
  }

  [[gnu::always_inline]] static float silu(float value) { return times_sigmoid(value, value); }

  static float gelu(float value) {
    return 0.5F * value * __builtin_erfcf(-value / std::numbers::sqrt2_v<float>);
  }

  // (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel where u is negative.
  static float gelu_tanh(float value) {
    constexpr float kFactor = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    return times_sigmoid(value, kFactor * value * (1 + 0.044715F * value * value));
  }

  static float clamped_swiglu(float gate, float up) {
    constexpr float kLimit = 7;
    constexpr float kSlope = 1.702F;
    gate = smaller(gate, kLimit);
    return times_sigmoid(gate, kSlope * gate) * (within(up, kLimit) + 1);
  }

  static float limited_swiglu(float gate, float up) {
    constexpr float kLimit = 10;
    return silu(smaller(gate, kLimit)) * within(up, kLimit);
  }

  template <float (*kFunction)(float)>
  static float gated(float gate, float up) {
    return kFunction(gate) * up;
  }

  template <float (*kFunction)(float)>
  static void on_each(float* values, std::int64_t rows) {
    for (std::int64_t i = 0; i < rows * kPanelChannels; ++i) values[i] = kFunction(values[i]);
  }

  template <float (*kFunction)(float, float)>
  static void on_pairs(float* values, std::int64_t rows) {
    for (std::int64_t row = 0; row < rows; ++row, values += kPanelChannels) {
      float results[kPanelChannels / 2];
      for (std::int64_t i = 0; i < kPanelChannels / 2; ++i) {
        results[i] = kFunction(values[2 * i], values[2 * i + 1]);
      }
      __builtin_memcpy(values, results, sizeof results);
    }
  }

  static void activate(float* values, std::int64_t rows, Activation activation) {
    switch (activation) {
      case Activation::kNone:
        return;
      case Activation::kRelu:
        return on_each<relu>(values, rows);
      case Activation::kSilu:
        return on_each<silu>(values, rows);
      case Activation::kGelu:
        return on_each<gelu>(values, rows);
      case Activation::kRelu2:
        return on_each<squared_relu>(values, rows);
      case Activation::kSwiglu:
        return on_pairs<gated<silu>>(values, rows);
      case Activation::kGeglu:
        return on_pairs<gated<gelu>>(values, rows);
      case Activation::kGegluTanh:
        return on_pairs<gated<gelu_tanh>>(values, rows);
      case Activation::kSwigluClamped:
        return on_pairs<clamped_swiglu>(values, rows);
      case Activation::kSwigluLimit10:
        return on_pairs<limited_swiglu>(values, rows);
    }
  }
};

}  // namespace needlefish::cpu
