// The plain, portable form of a weight, where quantisers, file formats and back ends meet:
//
//   W[n,k] = (value(codes[n,k]) - zero_points[n,G(k)]) * scales[n,G(k)] * channel_scales[n]
//
// With -min it is codes[n,k] * scales[n,G(k)] + zero_points[n,G(k)].
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "needlefish/context.h"
#include "needlefish/scheme.h"
#include "needlefish/tensor.h"

namespace needlefish {

// N, K, G and the group size are each from 1 to kMaxDimension.
inline constexpr std::int64_t kMaxDimension = std::int64_t{1} << 24;
// Bounds N * K and N * G.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;
// With quantised activations, bounds K, so that integer sums fit 32 bits. Packing pads each group
// to a multiple of 16 columns or more, and the padded K is held to the same bound.
inline constexpr std::int64_t kMaxQuantizedInputs = 65536;

// Scales are E4M3 exactly in nvfp4, and E8M0 (2^(byte - 127)) exactly in mxfp4.
enum class ScaleType : std::uint8_t { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E8M0 };

constexpr int size_of(ScaleType type) {
  if (type == ScaleType::kFloat32) return 4;
  return type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 2 : 1;
}

// As PyTorch names them: "float32", "float16", "bfloat16", "float8_e4m3fn" or "float8_e8m0fnu".
std::string_view to_string(ScaleType type);

// A second level of scales. With kDivide, a group's scale in W is the quotient
// scales[n,g] / channel_scales[n] rounded to float32, as NVFP4 checkpoints define it.
enum class ChannelScales : std::uint8_t { kNone, kMultiply, kDivide };

// G is 1 without a group size. With one it is ceil(K / group_size), unless there is a group_index:
// then G is free, and groups may be uneven or empty.
struct WeightInfo {
  Scheme scheme;
  ScaleType scale_type = ScaleType::kFloat16;
  std::int64_t n = 0;       // Output channels.
  std::int64_t k = 0;       // Inputs.
  std::int64_t groups = 0;  // G.
  bool has_group_index = false;
  ChannelScales channel_scales = ChannelScales::kNone;

  friend bool operator==(const WeightInfo&, const WeightInfo&) = default;
};

// The bytes of one code.
constexpr int code_size(const WeightInfo& info) {
  return info.scheme.weight == WeightElement::kFloat ? size_of(info.scale_type) : 1;
}

// Contiguous, row-major host arrays. Those that `info` does not call for are empty.
struct QuantizedView {
  WeightInfo info;
  std::span<const std::uint8_t> codes;             // [N, K] of code_size(info) bytes.
  std::span<const std::byte> scales;               // [N, G] of info.scale_type. In w16a16, ones.
  std::span<const std::uint8_t> zero_points;       // [N, G]: uint8 for -zp, or info.scale_type.
  std::span<const std::int32_t> group_index;       // [K]; empty means G(k) = k / group_size.
  std::span<const float> channel_scales;           // [N]
  std::span<const float> input_scale;              // [1] with -as: finite, and at least 2^-126.
  std::span<const std::int32_t> input_zero_point;  // [1] with -as-azp: one of x's codes.
};

// The same arrays, to be filled.
struct QuantizedBuffers {
  std::span<std::uint8_t> codes;
  std::span<std::byte> scales;
  std::span<std::uint8_t> zero_points;
  std::span<std::int32_t> group_index;
  std::span<float> channel_scales;
  std::span<float> input_scale;
  std::span<std::int32_t> input_zero_point;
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
  std::vector<float> channel_scales;
  std::vector<float> input_scale;
  std::vector<std::int32_t> input_zero_point;

  friend bool operator==(const QuantizedWeight&, const QuantizedWeight&) = default;
};

// Checks the limits, and that G and the type of the scales suit the scheme.
void validate(const WeightInfo& info);

// Also checks the arrays' sizes, that codes, zero points and group_index are in range, and that
// every float is finite. Every function that takes a QuantizedView does this itself.
void validate(const QuantizedView& weight, const ParallelFor& parallel_for = {});

// Fills `out`, a contiguous [N, K] array of `type`, with each exact product rounded once.
void dequantize(const QuantizedView& weight, FloatType type, std::span<std::byte> out,
                const ParallelFor& parallel_for = {});

}  // namespace needlefish
