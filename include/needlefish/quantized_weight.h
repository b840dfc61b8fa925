// The plain, portable form of a weight, where quantisers, file formats and back ends meet:
//
//   W[n,k] = (codes[n,k] - zero_points[n,G(k)]) * scales[n,G(k)]
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "needlefish/context.h"
#include "needlefish/scheme.h"
#include "needlefish/tensor.h"

namespace needlefish {

// N, K, G and the group size are each from 1 to kMaxDimension.
inline constexpr std::int64_t kMaxDimension = std::int64_t{1} << 24;
// Bounds N * K and N * G.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;

// G is 1 without a group size. With one it is ceil(K / group_size), unless there is a group_index:
// then G is free, and groups may be uneven or empty.
struct WeightInfo {
  Scheme scheme;
  FloatType scale_type = FloatType::kFloat16;
  std::int64_t n = 0;       // Output channels.
  std::int64_t k = 0;       // Inputs.
  std::int64_t groups = 0;  // G.
  bool has_group_index = false;

  friend bool operator==(const WeightInfo&, const WeightInfo&) = default;
};

// Contiguous, row-major host arrays.
struct QuantizedView {
  WeightInfo info;
  std::span<const std::uint8_t> codes;        // [N, K], one byte a code.
  std::span<const std::byte> scales;          // [N, G] of info.scale_type.
  std::span<const std::uint8_t> zero_points;  // [N, G] with -zp; else empty: the middle code.
  std::span<const std::int32_t> group_index;  // [K]; empty means G(k) = k / group_size.
};

// The same arrays, to be filled.
struct QuantizedBuffers {
  std::span<std::uint8_t> codes;
  std::span<std::byte> scales;
  std::span<std::uint8_t> zero_points;
  std::span<std::int32_t> group_index;
};

// The same arrays, owned.
struct QuantizedWeight {
  // Sizes the arrays for `weight_info`, and fills them with zeros.
  explicit QuantizedWeight(const WeightInfo& weight_info);

  [[nodiscard]] QuantizedView view() const;
  [[nodiscard]] QuantizedBuffers buffers();

  WeightInfo info;
  std::vector<std::uint8_t> codes;
  std::vector<std::byte> scales;
  std::vector<std::uint8_t> zero_points;
  std::vector<std::int32_t> group_index;

  friend bool operator==(const QuantizedWeight&, const QuantizedWeight&) = default;
};

// Checks the limits, and that G suits the scheme.
void validate(const WeightInfo& info);

// Also checks the arrays' sizes, that codes, zero points and group_index are in range, and that
// scales are finite. Every function that takes a QuantizedView does this itself.
void validate(const QuantizedView& weight, const ParallelFor& parallel_for = {});

// Fills `out`, a contiguous [N, K] array of `type`, with each exact product rounded once.
void dequantize(const QuantizedView& weight, FloatType type, std::span<std::byte> out,
                const ParallelFor& parallel_for = {});

}  // namespace needlefish
