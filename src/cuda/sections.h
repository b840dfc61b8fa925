// The parts of a packed weight's bytes, in order:
//
//   records         [strip][record], as in layout/record.h
//   channel scales  fp32, what the epilogue multiplies by, for each channel of each strip
//   factors         fp32, the two that made each of those; only with two levels of scales
//   source columns  int32, the column of x at each packed position; only if the layout gathers
//   slot groups     int32, the group of each slot; likewise
//
// Each starts at a multiple of 16 bytes. Only unpack reads the factors and the slot groups.
#pragma once

#include <cstddef>
#include <cstdint>

#include "layout/arguments.h"
#include "layout/record.h"
#include "needlefish/packed_weight.h"

namespace needlefish::cuda {

struct Sections {
  explicit Sections(const PackedLayout& packed);

  [[nodiscard]] std::size_t record_offset(std::int64_t strip, std::int64_t record) const {
    return static_cast<std::size_t>((strip * strip_records + record) * record_bytes(format));
  }

  // Whether rows of x, padded to whole vectors, can start in the middle of a 32-byte sector.
  [[nodiscard]] bool rows_split_sectors() const {
    return layout::ceil_div<std::int64_t>(positions, layout::kPrepareVector) % 2 == 1;
  }

  layout::RecordFormat format;
  std::int64_t strips;
  std::int64_t strip_records;
  std::int64_t positions;  // K, as the main loops see it.
  // Byte offsets.
  std::size_t channel_scales;
  std::size_t factors;
  std::size_t source_columns;
  std::size_t slot_groups;
  std::size_t end;
};

layout::Element element_of(ScaleType type);

}  // namespace needlefish::cuda
