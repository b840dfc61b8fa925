// Operands, threads and guarded memory for the tests.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "needlefish/packed_weight.h"

namespace needlefish::testing_support {

inline constexpr std::array kFloatTypes = {FloatType::kFloat32, FloatType::kFloat16,
                                           FloatType::kBFloat16};

#ifdef NEEDLEFISH_HAS_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

// One for each way of decoding on the CPU.
inline constexpr std::array kDecoderSchemes = {
    "w4a16-g32",    "w2a16-g32",     "w3a16-g32-zp", "w4a16-g32-fzp", "w8a16-g32",
    "w8a16-g32-zp", "w8a16-g32-fzp", "wfp8a16-g32",  "nvfp4",         "mxfp4",
    "w5a16-g32-zp", "w6a16-g32-fzp", "wnf4a16-g32",  "wiq4a16-g32",   "wbfp4a16-g32"};
inline constexpr std::array kChannelScales = {ChannelScales::kNone, ChannelScales::kMultiply,
                                              ChannelScales::kDivide};

// The schemes of GGUF's types that have minimums or two levels of scales. K is a multiple of 256.
std::vector<std::string> gguf_schemes(std::string_view activation);

// The largest relative error of rounding to a normal number, and the gap between subnormals.
double unit_roundoff(FloatType type);
double smallest_positive(FloatType type);

ParallelFor threads(int count);

std::vector<std::byte> to_bytes(std::span<const float> values, FloatType type);
std::vector<float> normal_values(std::int64_t count, std::uint32_t seed);

// Random codes and zero points, and scales of both signs, with some zeros among them.
// FP4 and -k ignore `scale_type`, and w16a16 the arguments after it.
// `indexed_groups`, if not 0, is G for a random group_index that leaves every third group empty.
QuantizedWeight random_weight(std::string_view scheme, std::int64_t n, std::int64_t k,
                              FloatType scale_type = FloatType::kFloat16,
                              std::int64_t indexed_groups = 0,
                              ChannelScales channel_scales = ChannelScales::kNone);

// A code's value, written from the element's definition and not from the library's table.
double value_of_code(WeightElement element, int code);

// A group's scale, with the channel scale, its zero point and its minimum. `index` counts within
// [N, G].
double scale_at(const QuantizedWeight& weight, std::int64_t index);
double zero_point_at(const QuantizedWeight& weight, std::int64_t index);
double minimum_at(const QuantizedWeight& weight, std::int64_t index);

// W, straight from its definition. Products are exact in double, unless float32 scales meet float
// zero points or channel scales.
std::vector<double> exact_values(const QuantizedWeight& weight);

// Products of rows of x with W, in double.
class ExactProduct {
 public:
  struct Sum {
    double value;
    // What rounding errors are in proportion to. With -min, a minimum counts as a term of its own.
    double magnitude;
  };

  explicit ExactProduct(const QuantizedWeight& weight);

  [[nodiscard]] Sum of(std::span<const double> row, std::int64_t channel) const;

 private:
  std::vector<double> values_;
  std::vector<double> magnitudes_;
};

std::vector<double> row_of(const MatrixView& x, std::int64_t row);

// Memory that ends at a page that cannot be touched, and follows a band of poison. It starts out
// as poison too, which reads as NaN in every float type.
class GuardedBytes {
 public:
  static constexpr std::byte kPoison{0xFF};

  explicit GuardedBytes(std::size_t size);
  explicit GuardedBytes(std::span<const std::byte> contents);
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;
  // Fails the test if the band was written.
  ~GuardedBytes();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] std::byte* data() const { return bytes_.data(); }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
};

struct Packed {
  explicit Packed(const QuantizedWeight& weight, const ParallelFor& parallel_for = {});

  [[nodiscard]] PackedView view() const { return {layout, bytes}; }

  PackedLayout layout;
  GuardedBytes memory;  // The size of `bytes`, rounded up to keep them aligned.
  std::span<std::byte> bytes;
};

// Whether `call` throws std::invalid_argument, with every one of `parts` in its message.
testing::AssertionResult refuses(const std::function<void()>& call,
                                 std::initializer_list<std::string_view> parts);

}  // namespace needlefish::testing_support
