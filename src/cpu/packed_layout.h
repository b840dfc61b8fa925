// Where things lie in a weight packed for CPUs: its panels, the column plan's tables as int32, any
// channel scales as float, and any static scale and zero point of x as float and int32.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "needlefish/packed_weight.h"

namespace needlefish::cpu {

constexpr bool takes_nibbles(WeightElement element) { return code_bits(element) <= 4; }

// Offsets and sizes are in bytes.
struct Sections {
  explicit Sections(const PackedLayout& layout);

  std::int64_t positions;
  std::int64_t panels;
  std::int64_t position_size;     // Of a panel's codes at one position.
  std::int64_t zero_points_size;  // Of a panel's zero points for one group.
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
  std::int64_t size;
};

struct ColumnTables {
  std::span<const std::int32_t> slot_group;
  std::span<const std::int32_t> source_column;  // Empty unless the layout gathers.
};

// Refuses tables that point outside the weight, as when the bytes belong to another layout.
ColumnTables read_column_tables(std::string_view operation, const PackedView& packed);

}  // namespace needlefish::cpu
