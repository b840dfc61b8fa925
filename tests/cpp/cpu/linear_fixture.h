// Runs linear on one of the CPU's instruction sets, and checks it against float64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "api/run.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "needlefish/linear.h"
#include "tests/cpp/support/support.h"

namespace needlefish::testing_support {

inline constexpr std::array kActivations = {Activation::kNone, Activation::kRelu, Activation::kSilu,
                                            Activation::kGelu};

// One row, several rows decoded in registers or not, and more than a tile, on every set.
inline constexpr std::array kRowCounts = {1, 2, 7, 14};

inline double activate(double value, Activation activation) {
  if (activation == Activation::kRelu) return std::max(value, 0.0);
  if (activation == Activation::kSilu) return value / (1 + std::exp(-value));
  if (activation == Activation::kGelu) return value * std::erfc(-value / std::numbers::sqrt2) / 2;
  return value;
}

struct Input {
  Input(std::span<const float> values, std::int64_t k, FloatType type)
      : memory(to_bytes(values, type)),
        view{memory.data(), type, std::ssize(values) / k, k, k, 1} {}
  Input(std::int64_t m, std::int64_t k, FloatType type)
      : Input(normal_values(m * k, static_cast<std::uint32_t>(m)), k, type) {}

  GuardedBytes memory;
  MatrixView view;
};

struct Options {
  const void* bias = nullptr;
  Activation activation = Activation::kNone;
  int thread_count = 3;
};

class CpuLinear : public testing::TestWithParam<std::string_view> {
 protected:
  static std::vector<std::byte> run(const MatrixView& x, const Packed& packed,
                                    Options options = {}) {
    const GuardedBytes y(x.rows * packed.layout.info.n * size_of(x.type));
    const LinearCall call{x, packed.view(), options.bias, options.activation, y.data()};
    const Context context{.parallel_for = threads(options.thread_count)};
    needlefish::run(gemm_of(call), context, GetParam());
    return {y.bytes().begin(), y.bytes().end()};
  }

  static void check(const MatrixView& x, const QuantizedWeight& weight, Options options = {}) {
    const Packed packed(weight);
    SCOPED_TRACE(concatenate(packed.layout, " on ", x.rows, " rows of ", x.type));
    const std::vector<std::byte> y = run(x, packed, options);
    const ExactProduct exact(weight);
    // A term is rounded twice as a product, once by a float zero point or minimum and twice by a
    // channel scale, then by each later addition: within its block of 128 positions, among the
    // slots, and of the bias.
    const int roundings = 2 + (has_float_zero_points(weight.info.scheme) ? 1 : 0) +
                          (weight.channel_scales.empty() ? 0 : 2);
    const double gamma =
        static_cast<double>(roundings + 128 + packed.layout.slots + 1) * 0x1.01p-24;
    for (std::int64_t m = 0; m < x.rows; ++m) {
      const std::vector<double> row = row_of(x, m);
      for (std::int64_t n = 0; n < weight.info.n; ++n) {
        const double bias = options.bias == nullptr ? 0 : load_float(options.bias, x.type, n);
        const auto [product, magnitude] = exact.of(row, n);
        const double sum = product + bias;
        double error = gamma * (magnitude + std::abs(bias));
        // No activation is steeper than 1.13, and computing one takes a few more roundings.
        if (options.activation != Activation::kNone) error = 1.13 * error + 0x1p-21 * std::abs(sum);
        const double expected = activate(sum, options.activation);
        error += unit_roundoff(x.type) * (std::abs(expected) + error) + smallest_positive(x.type);
        ASSERT_NEAR(load_float(y.data(), x.type, m * weight.info.n + n), expected, error)
            << "row " << m << ", channel " << n;
      }
    }
  }

  static void check_row_counts(const QuantizedWeight& weight,
                               FloatType type = FloatType::kFloat32) {
    for (const int m : kRowCounts) check(Input(m, weight.info.k, type).view, weight);
  }
};

}  // namespace needlefish::testing_support
