// One channel of a 2:4 weight, to and from the bundles of its panel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/column_plan.h"

namespace needlefish::cpu {

// `ordered` has a code for each position. Those with no column are overwritten.
void write_bundles(const QuantizedView& weight, const ColumnPlan& plan, int code_bits,
                   std::int64_t channel, std::span<std::uint8_t> ordered, std::byte* panel);

void read_bundles(const std::byte* panel, const WeightInfo& info, int code_bits,
                  std::span<const std::uint8_t> zero_points,
                  std::span<const std::int32_t> slot_group, std::int64_t channel,
                  std::span<std::uint8_t> ordered);

}  // namespace needlefish::cpu
