// The parts of a packed weight's bytes, in order:
//
//   records         [strip][record], as in layout/record.h
//   channel scales  fp32, what the epilogue multiplies by, for each channel of each strip
//   channel extras  32 bits for each too, if the format has any: where it can fold, its largest
//                   weight over its channel scale, in fp32; where x has zero points, the sum of
//                   its decoded codes
//   static scale    x's scale and zero point, if the scheme has them
//   factors         fp32, the two that made each channel scale; only if the weight has its own
//   source columns  int32, the column of x at each packed position; only if the layout gathers
//   slot groups     int32, the group of each slot; likewise
//   strip traits    32 bits for each strip, if the format has any; from version 2 of the layout
//
// Each section that kernels read in vectors starts at a multiple of 16 bytes. Only unpack reads the
// factors and the slot groups.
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

  // The operands of a call whose y has this type.
  [[nodiscard]] layout::Operands operands(FloatType type, bool fast_accum) const;

  [[nodiscard]] bool has_weight_sums() const {
    return token_parameters == layout::TokenParameters::kScaleAndZeroPoint;
  }

  [[nodiscard]] bool has_traits() const { return strip_traits != end; }

  layout::RecordFormat format;
  layout::TokenParameters token_parameters;
  bool prunes_x;
  std::int64_t strips;
  std::int64_t strip_records;
  std::int64_t positions;  // K, as the main loops see it.
  // Byte offsets.
  std::size_t channel_scales;
  std::size_t channel_extras;
  std::size_t static_scale;
  std::size_t factors;
  std::size_t source_columns;
  std::size_t slot_groups;
  std::size_t strip_traits;
  std::size_t end;
};

layout::Element element_of(ScaleType type);

}  // namespace needlefish::cuda
