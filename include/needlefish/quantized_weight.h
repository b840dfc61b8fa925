// The plain, portable form of a weight, where quantisers, file formats and back ends meet:
//
//   W[n,k] = (codes[n,k] - zero_points[n,G(k)]) * scales[n,G(k)]
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "needlefish/scheme.h"
#include "needlefish/tensor.h"

namespace needlefish {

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
  std::span<const std::uint8_t> zero_points;  // [N, G]; empty means the middle code.
  std::span<const std::int32_t> group_index;  // [K]; empty means G(k) = k / group_size.
};

// The same arrays, to be filled.
struct QuantizedBuffers {
  std::span<std::uint8_t> codes;
  std::span<std::byte> scales;
  std::span<std::uint8_t> zero_points;
  std::span<std::int32_t> group_index;
};

}  // namespace needlefish
