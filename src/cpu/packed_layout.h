// Where things lie in a weight packed for CPUs: its panels, the column plan's tables as int32, any
// channel scales as float, any static scale and zero point of x as float and int32, for bfloat16
// weights the least magnitude but zero as float, and any sums of codes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/codes.h"
#include "cpu/panel.h"
#include "needlefish/packed_weight.h"

namespace needlefish::cpu {

constexpr bool takes_nibbles(WeightElement element) { return code_bits(element) <= 4; }

// Otherwise the products are of floats.
constexpr bool multiplies_integers(const Scheme& scheme) {
  return is_integer(scheme.weight) && is_integer(scheme.activation) &&
         scheme.zero_points != ZeroPoints::kFloat;
}

constexpr bool has_bfloat16_codes(const WeightInfo& info) {
  return info.scheme == kUnquantized && info.scale_type == ScaleType::kBFloat16;
}

// The runs of positions that an integer product sums before it scales them: the slots, or all of K
// if that has one scale.
constexpr std::int64_t count_runs(const PackedLayout& layout) {
  if (layout.info.groups > 1) return layout.slots;
  // Only where both factors reach 255 can a whole sum pass 31 bits. Half of it cannot.
  const Scheme& scheme = layout.info.scheme;
  const bool is_wide = !takes_nibbles(scheme.weight) && scheme.activation_zero_points &&
                       scheme.zero_points != ZeroPoints::kNone;
  return is_wide && layout.slots * layout.slot_size > kMaxQuantizedInputs / 2 ? 2 : 1;
}

// A zero point of x multiplies each run's sum of codes: [panels][runs][kPanelChannels] of uint32.
// Those of groups would take too much memory, so they are found on each call.
constexpr bool stores_code_sums(const WeightInfo& info) {
  return multiplies_integers(info.scheme) && info.scheme.activation_zero_points && info.groups == 1;
}

// Offsets and sizes are in bytes.
struct Sections {
  explicit Sections(const PackedLayout& layout);

  std::int64_t positions;
  std::int64_t panels;
  std::int64_t dense_position_size;  // As the next, without compression.
  std::int64_t position_size;        // Of a panel's codes at one position.
  std::int64_t zero_points_size;     // Of a panel's zero points for one group.
  // Within a panel, whose codes come first.
  std::int64_t scales;
  std::int64_t zero_points;
  std::int64_t panel_size;
  // Within the weight.
  std::int64_t slot_group;
  std::int64_t source_column;
  std::int64_t channel_scales;
  std::int64_t input_scale;
  std::int64_t input_zero_point;
  std::int64_t least_weight;
  std::int64_t code_sums;
  std::int64_t size;
};

struct ColumnTables {
  std::span<const std::int32_t> slot_group;
  std::span<const std::int32_t> source_column;  // Empty unless the layout gathers.
};

// Refuses tables that point outside the weight, as when the bytes belong to another layout.
ColumnTables read_column_tables(std::string_view operation, const PackedView& packed);

// Of one panel. A weight with one group may be cut into slots of any size.
inline PanelBlock slots_of(const PackedView& packed, const Sections& sections,
                           const ColumnTables& tables, std::int64_t panel, std::int64_t first_slot,
                           std::int64_t slots, std::int64_t slot_size) {
  const WeightInfo& info = packed.layout.info;
  const std::byte* const bytes = &packed.bytes[panel * sections.panel_size];
  return {
      .codes = bytes + first_slot * slot_size * sections.position_size,
      .scales = bytes + sections.scales,
      .zero_points = bytes + sections.zero_points,
      .slot_group = &tables.slot_group[first_slot],
      .slots = slots,
      .slot_size = slot_size,
      .scale_type = info.scale_type,
      .zero_point_kind = info.scheme.zero_points,
      .zero_code = static_cast<float>(zero_code(info.scheme.weight)),
  };
}

}  // namespace needlefish::cpu
