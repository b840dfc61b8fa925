// Checks on portable weights. Each error starts with the name of the `operation`.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/column_plan.h"
#include "core/superblocks.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

// K when the scheme has no group size.
constexpr std::int64_t columns_per_group(const WeightInfo& info) {
  return info.scheme.group_size == 0 ? info.k : info.scheme.group_size;
}

constexpr bool takes_group_index(const Scheme& scheme) {
  return scheme != kUnquantized && scheme.sparsity == Sparsity::kNone && !scheme.squared_relu &&
         scheme.activation_group_size == 0 && !has_superblocks(scheme);
}

void check_dimension(std::string_view operation, std::string_view name, std::int64_t value);
void check_scheme(std::string_view operation, const Scheme& scheme);
void check_info(std::string_view operation, const WeightInfo& info);
void check_weight(std::string_view operation, const QuantizedView& weight,
                  const ParallelFor& parallel_for);
// For a dense, quantised weight whose codes are elsewhere.
void check_all_but_codes(std::string_view operation, const QuantizedView& weight,
                         const ParallelFor& parallel_for);

// These take an `info` that has passed.
void check_buffers(std::string_view operation, const WeightInfo& info,
                   const QuantizedBuffers& buffers);
void check_buffers_but_codes(std::string_view operation, const WeightInfo& info,
                             const QuantizedBuffers& buffers);
void check_group_index(std::string_view operation, const WeightInfo& info,
                       std::span<const std::int32_t> group_index);
void check_slots(std::string_view operation, const WeightInfo& info, const SlotShape& shape);

// One row of codes or zero points.
void check_codes(std::string_view operation, std::string_view name, WeightElement element,
                 std::int64_t row, std::span<const std::uint8_t> codes);
// One row of scales, float zero points or float weights.
void check_finite(std::string_view operation, std::string_view name, std::int64_t row,
                  std::span<const float> values);

}  // namespace needlefish
