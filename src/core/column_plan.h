// Cuts K into equal slots that each lie within one group, so that main loops see regular groups.
#pragma once

#include <cstdint>
#include <vector>

#include "needlefish/quantized_weight.h"

namespace needlefish {

inline constexpr std::int32_t kSmallestSlot = 16;
inline constexpr std::int32_t kLargestSlot = 128;
inline constexpr std::int32_t kNoColumn = -1;

struct ColumnPlan {
  std::int32_t slot_size = 0;  // A power of two from kSmallestSlot to kLargestSlot.
  // [slots]: the group of each slot. Every group has a slot, so that its scale survives packing.
  std::vector<std::int32_t> slot_group;
  // [slots * slot_size]: the column at each position, or kNoColumn. Empty if position p holds
  // column p, which needs no group_index and a group size that is 0, at least K, or a multiple
  // of 16; then there are ceil(K / slot_size) slots.
  std::vector<std::int32_t> source_column;
};

// `group_index` is empty exactly when the weight has none.
ColumnPlan plan_columns(const WeightInfo& info, std::span<const std::int32_t> group_index);

}  // namespace needlefish
