#include "needlefish/quantized_weight.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

// Of the two floats round an inexact value, the one whose last bit is set. Rounding that to a
// narrower type gives the same as rounding the value itself.
float round_to_odd(double exact) {
  const auto nearest = static_cast<float>(exact);
  const auto overshot = static_cast<std::uint32_t>(std::abs(nearest) > std::abs(exact));
  const auto inexact = static_cast<std::uint32_t>(nearest != exact);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshot) | inexact);
}

// Spreads a row's values from its groups to its columns.
template <typename Value>
void spread(const QuantizedView& weight, std::span<const Value> by_group,
            std::span<Value> by_column) {
  const WeightInfo& info = weight.info;
  if (info.has_group_index) {
    std::ranges::transform(weight.group_index, by_column.begin(),
                           [&](std::int32_t group) { return by_group[group]; });
    return;
  }
  const std::int64_t size = columns_per_group(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    std::fill_n(&by_column[group * size], std::min(size, info.k - group * size), by_group[group]);
  }
}

}  // namespace

QuantizedWeight::QuantizedWeight(const WeightInfo& weight_info) : info(weight_info) {
  validate(info);
  codes.resize(info.n * info.k);
  scales.resize(info.n * info.groups * size_of(info.scale_type));
  zero_points.resize(info.scheme.zero_points ? info.n * info.groups : 0);
  group_index.resize(info.has_group_index ? info.k : 0);
}

QuantizedView QuantizedWeight::view() const {
  return {info, codes, scales, zero_points, group_index};
}

QuantizedBuffers QuantizedWeight::buffers() { return {codes, scales, zero_points, group_index}; }

void validate(const WeightInfo& info) { check_info("QuantizedWeight", info); }

void validate(const QuantizedView& weight, const ParallelFor& parallel_for) {
  check_weight("QuantizedWeight", weight, parallel_for);
}

void dequantize(const QuantizedView& weight, FloatType type, std::span<std::byte> out,
                const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  check_weight("dequantize", weight, parallel_for);
  require(std::ssize(out) == info.n * info.k * size_of(type),
          "dequantize: the output must be [N, K] = [", info.n, ", ", info.k, "] of ", type,
          ", got ", out.size(), " bytes");

  // A 16-bit scale times a code is exact in float. A float32 scale times a code is not.
  const bool rounds_twice = info.scale_type == FloatType::kFloat32 && type != FloatType::kFloat32;
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> scales(info.groups);
    std::vector<float> values(info.k);
    std::vector<std::uint8_t> zero_points(info.k, middle_code(info.scheme.weight));
    for (std::int64_t row = begin; row < end; ++row) {
      load_floats(weight.scales.data(), info.scale_type, row * info.groups, 1, scales);
      spread<float>(weight, scales, values);
      if (info.scheme.zero_points) {
        spread<std::uint8_t>(weight, weight.zero_points.subspan(row * info.groups, info.groups),
                             zero_points);
      }
      const auto codes = weight.codes.subspan(row * info.k, info.k);
      for (std::size_t column = 0; column < codes.size(); ++column) {
        const auto steps = static_cast<float>(codes[column] - zero_points[column]);
        values[column] =
            rounds_twice ? round_to_odd(double{steps} * values[column]) : steps * values[column];
      }
      store_floats(out.data(), type, row * info.k, values);
    }
  });
}

}  // namespace needlefish
