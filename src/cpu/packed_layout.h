// Where things lie in a weight packed for CPUs: its panels, the column plan's tables as int32, any
// channel scales as float, any static scale and zero point of x as float and int32, for bfloat16
// weights the least magnitude but zero as float, and any sums of codes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/codes.h"
#include "core/superblocks.h"
#include "cpu/panel.h"
#include "needlefish/packed_weight.h"

namespace needlefish::cpu {

constexpr bool takes_nibbles(WeightElement element) { return code_bits(element) <= 4; }

// Whether an element is a table of whole numbers that signed bytes hold.
constexpr bool has_byte_values(WeightElement element) {
  const std::span values = traits_of(element).values;
  return !values.empty() && std::ranges::all_of(values, [](float value) {
    return value >= -128 && value <= 127 && value == static_cast<float>(static_cast<int>(value));
  });
}

// Otherwise the products are of floats.
constexpr bool multiplies_integers(const Scheme& scheme) {
  return is_integer(scheme.activation) && scheme.zero_points != ZeroPoints::kFloat &&
         (is_integer(scheme.weight) || has_byte_values(scheme.weight));
}

// Whether integer products look up each code's value, and then go on as for 8-bit integers.
constexpr bool looks_up_bytes(const Scheme& scheme) {
  return !is_integer(scheme.weight) && multiplies_integers(scheme);
}

// Whether dot products take the codes as nibbles, after any expansion.
constexpr bool multiplies_nibbles(const Scheme& scheme) {
  return takes_nibbles(scheme.weight) && !looks_up_bytes(scheme);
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
  const bool is_wide = code_bits(scheme.weight) == 8 && scheme.activation_zero_points &&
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
  int code_bits;               // As they are stored.
  std::int64_t position_size;  // Of a panel's codes at one position.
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

// The bytes of a panel's small integers for one group.
constexpr std::int64_t small_integer_row_bytes(int bits) {
  return bits <= 4 ? kNibbleRowBytes : kPanelChannels;
}

// The bytes of a panel's scales for one superblock, or of its minimums.
constexpr std::int64_t superblock_bytes(const Scheme& scheme) {
  return kFactorRowBytes +
         superblock_groups(scheme) * small_integer_row_bytes(scheme.multiplier_bits);
}

struct ColumnTables {
  std::span<const std::int32_t> slot_group;
  std::span<const std::int32_t> source_column;  // Empty unless the layout gathers.
};

// Refuses tables that point outside the weight, as when the bytes belong to another layout.
ColumnTables read_column_tables(std::string_view operation, const PackedView& packed);

// A weight's panels, cut into slots of one size. A weight with one group may take any size.
class PanelSlots {
 public:
  PanelSlots(const PackedView& packed, const Sections& sections, const ColumnTables& tables,
             std::int64_t slot_size);

  // The first slot starts at a multiple of kBlockPositions.
  [[nodiscard]] PanelBlock block(std::int64_t panel, std::int64_t first_slot,
                                 std::int64_t slots) const {
    PanelBlock part = first_;
    part.codes += panel * panel_size_ + first_slot * slot_bytes_;
    part.scales += panel * panel_size_;
    part.zero_points += panel * panel_size_;
    part.slot_group += first_slot;
    part.slots = slots;
    return part;
  }

 private:
  PanelBlock first_;
  std::int64_t panel_size_;
  std::int64_t slot_bytes_;
};

}  // namespace needlefish::cpu
