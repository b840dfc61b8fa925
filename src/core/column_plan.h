// Cuts K into equal slots that each lie within one group, so that main loops see regular groups.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "needlefish/packed_weight.h"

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

// A back end that stores these tables reads them back from the caller's bytes, which may not belong
// to the layout. So it takes any column outside [0, K) as kNoColumn, and checks groups likewise.

// The size of a plan, without its tables.
struct SlotShape {
  std::int32_t slot_size = 0;
  std::int64_t slots = 0;
  bool gathers = false;  // Whether the plan has a source_column.

  friend bool operator==(const SlotShape&, const SlotShape&) = default;
};

// `group_index` is valid, and empty exactly when the weight has none.
SlotShape plan_slots(const WeightInfo& info, std::span<const std::int32_t> group_index);

// The slots of this size that a weight with a group_index needs.
std::int64_t count_slots(const WeightInfo& info, std::span<const std::int32_t> group_index,
                         std::int32_t slot_size);

// The layout has enough slots. Any that are over, as experts may have, hold no column.
ColumnPlan plan_columns(const PackedLayout& layout, std::span<const std::int32_t> group_index);

// Whether `shape` is the plan for `info` or, given a group_index, within the bounds of every plan:
// a slot for each group, a position for each column, and fewer than 2^29 positions. Constant time.
bool is_plausible(const SlotShape& shape, const WeightInfo& info);

}  // namespace needlefish
