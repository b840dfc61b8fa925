#include "core/column_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/checks.h"
#include "core/integers.h"

namespace needlefish {
namespace {

// Larger slots mean fewer scales to store and apply, which is worth about 3% more positions.
constexpr std::int64_t with_padding_allowance(std::int64_t positions) {
  return positions + positions / 32;
}

template <typename CountSlots>
SlotShape choose_shape(bool gathers, const CountSlots& count_slots) {
  const std::int64_t allowed = with_padding_allowance(count_slots(kSmallestSlot) * kSmallestSlot);
  std::int32_t slot_size = kLargestSlot;
  while (count_slots(slot_size) * slot_size > allowed) slot_size /= 2;
  return {slot_size, count_slots(slot_size), gathers};
}

SlotShape plan_consecutive_groups(const WeightInfo& info) {
  // Padding costs most in the widest elements, and no GPU kernel needs these in whole records.
  if (info.scheme == kUnquantized) {
    return choose_shape(/*gathers=*/false,
                        [&](std::int32_t slot_size) { return divide_up(info.k, slot_size); });
  }
  if (info.groups == 1) return {kLargestSlot, divide_up(info.k, kLargestSlot), false};
  const std::int32_t group_size = info.scheme.group_size;
  const std::int32_t divisor = std::gcd(group_size, kLargestSlot);
  if (divisor >= kSmallestSlot) return {divisor, divide_up(info.k, divisor), false};
  return choose_shape(/*gathers=*/true, [&](std::int32_t slot_size) {
    return info.k / group_size * divide_up(group_size, slot_size) +
           divide_up(info.k % group_size, slot_size);
  });
}

std::int64_t group_of(const WeightInfo& info, std::span<const std::int32_t> group_index,
                      std::int64_t column) {
  return info.has_group_index ? group_index[column] : column / columns_per_group(info);
}

std::vector<std::int32_t> count_columns(const WeightInfo& info,
                                        std::span<const std::int32_t> group_index) {
  std::vector<std::int32_t> columns(info.groups);
  for (std::int64_t column = 0; column < info.k; ++column) {
    ++columns[group_of(info, group_index, column)];
  }
  return columns;
}

std::int64_t slots_of_group(std::int32_t columns, std::int32_t slot_size) {
  return divide_up(std::max(columns, 1), slot_size);
}

std::int64_t slots_of_groups(std::span<const std::int32_t> group_columns, std::int32_t slot_size) {
  std::int64_t slots = 0;
  for (const std::int32_t columns : group_columns) slots += slots_of_group(columns, slot_size);
  return slots;
}

}  // namespace

std::int64_t count_slots(const WeightInfo& info, std::span<const std::int32_t> group_index,
                         std::int32_t slot_size) {
  return slots_of_groups(count_columns(info, group_index), slot_size);
}

SlotShape plan_slots(const WeightInfo& info, std::span<const std::int32_t> group_index) {
  if (!info.has_group_index) return plan_consecutive_groups(info);
  const std::vector<std::int32_t> group_columns = count_columns(info, group_index);
  return choose_shape(/*gathers=*/true, [&](std::int32_t slot_size) {
    return slots_of_groups(group_columns, slot_size);
  });
}

bool is_plausible(const SlotShape& shape, const WeightInfo& info) {
  if (!info.has_group_index) return shape == plan_consecutive_groups(info);
  const std::int64_t most_positions = with_padding_allowance(info.k + info.groups * kSmallestSlot);
  return shape.gathers && shape.slot_size >= kSmallestSlot && shape.slot_size <= kLargestSlot &&
         std::has_single_bit(static_cast<std::uint32_t>(shape.slot_size)) &&
         shape.slots >= std::max(info.groups, divide_up(info.k, shape.slot_size)) &&
         shape.slots <= most_positions / shape.slot_size;
}

ColumnPlan plan_columns(const PackedLayout& layout, std::span<const std::int32_t> group_index) {
  const WeightInfo& info = layout.info;
  ColumnPlan plan;
  plan.slot_size = layout.slot_size;
  plan.slot_group.reserve(layout.slots);

  std::vector<std::size_t> next_position;  // [G]
  next_position.reserve(info.groups);
  for (const std::int32_t columns : count_columns(info, group_index)) {
    const auto group = static_cast<std::int32_t>(next_position.size());
    next_position.push_back(plan.slot_group.size() * layout.slot_size);
    plan.slot_group.insert(plan.slot_group.end(), slots_of_group(columns, layout.slot_size), group);
  }
  plan.slot_group.resize(layout.slots, plan.slot_group.back());
  if (layout.gathers) {
    plan.source_column.assign(layout.slots * layout.slot_size, kNoColumn);
    for (std::int32_t column = 0; column < info.k; ++column) {
      plan.source_column[next_position[group_of(info, group_index, column)]++] = column;
    }
  }
  return plan;
}

}  // namespace needlefish
