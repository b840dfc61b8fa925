// Between the plain form of a weight and the GPU's records, on the host.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/column_plan.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "cuda/backend.h"
#include "cuda/sections.h"

namespace needlefish::cuda {
namespace {

using layout::kRecordInputs;
using layout::kStripChannels;

// One record of the two channels that share words, a byte for each code.
using CodePair = std::array<std::array<std::uint8_t, kRecordInputs>, 2>;

// Calls visit(byte offset in the record, first input) for each word of an even channel and the
// next.
template <class Visit>
void for_each_word(int channel, Visit visit) {
  const int slab = channel / layout::kSlabChannels;
  const int first_lane = channel % layout::kSlabChannels * 2;
  for (int lane = first_lane; lane < first_lane + 4; ++lane) {
    for (int step = 0; step < layout::kRecordSteps; ++step) {
      visit(layout::codes_offset(slab, step / layout::kHalfSteps, lane) +
                step % layout::kHalfSteps * 4,
            step * layout::kStepInputs + layout::lane_column(lane));
    }
  }
}

void write_codes(const CodePair& codes, int channel, std::byte* record) {
  for_each_word(channel, [&](int offset, int input) {
    std::uint32_t word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
      word |=
          std::uint32_t{codes[layout::nibble_channel(nibble)][input + layout::nibble_input(nibble)]}
          << 4 * nibble;
    }
    std::memcpy(record + offset, &word, sizeof word);
  });
}

CodePair read_codes(const std::byte* record, int channel) {
  CodePair codes;
  for_each_word(channel, [&](int offset, int input) {
    std::uint32_t word = 0;
    std::memcpy(&word, record + offset, sizeof word);
    for (int nibble = 0; nibble < 8; ++nibble) {
      codes[layout::nibble_channel(nibble)][input + layout::nibble_input(nibble)] =
          word >> 4 * nibble & 0xF;
    }
  });
  return codes;
}

// What packing and unpacking both need to find an element.
struct Geometry {
  WeightInfo info;
  Sections sections;
  ColumnPlan plan;

  [[nodiscard]] std::int64_t slots() const { return std::ssize(plan.slot_group); }

  [[nodiscard]] std::int64_t positions_in(std::int64_t record) const {
    return std::min<std::int64_t>(kRecordInputs, sections.positions - record * kRecordInputs);
  }

  [[nodiscard]] std::size_t record_offset(std::int64_t row, std::int64_t record) const {
    return sections.record_offset(row / kStripChannels, record);
  }

  [[nodiscard]] std::size_t scale_offset(std::int64_t row, std::int64_t slot) const {
    return record_offset(row, slot / sections.format.slots) +
           layout::scale_offset(sections.format, slot_in_record(slot), channel_in_strip(row));
  }

  [[nodiscard]] std::size_t zero_point_offset(std::int64_t row, std::int64_t slot) const {
    return record_offset(row, slot / sections.format.slots) +
           layout::zero_point_offset(sections.format, slot_in_record(slot), channel_in_strip(row));
  }

  [[nodiscard]] int slot_in_record(std::int64_t slot) const {
    return static_cast<int>(slot % sections.format.slots);
  }

  static int channel_in_strip(std::int64_t row) { return static_cast<int>(row % kStripChannels); }
};

void pack_codes(const QuantizedView& weight, const Geometry& geometry, std::int64_t even_row,
                std::byte* packed) {
  const std::int64_t rows = std::min<std::int64_t>(2, weight.info.n - even_row);
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    const std::int64_t first = record * kRecordInputs;
    const std::int64_t count = geometry.positions_in(record);
    CodePair codes{};  // Padding meets zeros in x, so any code will do.
    for (std::int64_t i = 0; i < rows; ++i) {
      const std::uint8_t* const row = weight.codes.data() + (even_row + i) * weight.info.k;
      if (geometry.plan.source_column.empty()) {
        std::copy_n(row + first, count, codes[i].begin());
        continue;
      }
      for (std::int64_t position = 0; position < count; ++position) {
        const std::int32_t column = geometry.plan.source_column[first + position];
        if (column != kNoColumn) codes[i][position] = row[column];
      }
    }
    write_codes(codes, Geometry::channel_in_strip(even_row),
                packed + geometry.record_offset(even_row, record));
  }
}

void unpack_codes(const std::byte* packed, const Geometry& geometry, std::int64_t even_row,
                  const QuantizedBuffers& weight) {
  const std::int64_t rows = std::min<std::int64_t>(2, geometry.info.n - even_row);
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    const std::int64_t first = record * kRecordInputs;
    const std::int64_t count = geometry.positions_in(record);
    const CodePair codes = read_codes(packed + geometry.record_offset(even_row, record),
                                      Geometry::channel_in_strip(even_row));
    for (std::int64_t i = 0; i < rows; ++i) {
      std::uint8_t* const row = weight.codes.data() + (even_row + i) * geometry.info.k;
      if (geometry.plan.source_column.empty()) {
        std::copy_n(codes[i].begin(), count, row + first);
        continue;
      }
      for (std::int64_t position = 0; position < count; ++position) {
        const std::int32_t column = geometry.plan.source_column[first + position];
        if (column != kNoColumn) row[column] = codes[i][position];
      }
    }
  }
}

// A record holds a scale times this. Doubles keep every step exact.
double normalising_factor(layout::Element scale_type, float channel_scale) {
  return std::ldexp(1.0 / channel_scale, layout::top_scale_exponent(scale_type));
}

void pack_scales(const QuantizedView& weight, const Geometry& geometry, std::int64_t row,
                 std::span<float> scales, std::byte* packed) {
  const WeightInfo& info = weight.info;
  const layout::RecordFormat format = geometry.sections.format;
  load_scales(weight.scales.data(), info.scale_type, row * info.groups, scales);
  float largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::abs(scale));
  const int exponent = largest == 0 ? 0 : std::ilogb(largest);
  require(exponent < layout::kScaleExponentLimit, "pack: on a GPU, scales must be below 2^",
          layout::kScaleExponentLimit, ", got ", largest, " in row ", row);

  const bool grouped = format.scale != layout::Element::kNone;
  const float channel_scale = grouped ? std::ldexp(1.0F, exponent) : scales[0];
  store_float(packed + geometry.sections.channel_scales, FloatType::kFloat32, row, channel_scale);
  const double factor = grouped ? normalising_factor(format.scale, channel_scale) : 1;
  for (std::int64_t slot = 0; slot < geometry.slots(); ++slot) {
    const std::int32_t group = geometry.plan.slot_group[slot];
    if (grouped) {
      store_scale(packed + geometry.scale_offset(row, slot), info.scale_type, 0,
                  static_cast<float>(scales[group] * factor));
    }
    if (format.zero_points) {
      packed[geometry.zero_point_offset(row, slot)] =
          std::byte{weight.zero_points[row * info.groups + group]};
    }
  }
}

void unpack_scales(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                   const QuantizedBuffers& weight) {
  const WeightInfo& info = geometry.info;
  const layout::RecordFormat format = geometry.sections.format;
  const bool grouped = format.scale != layout::Element::kNone;
  const float channel_scale =
      load_float(packed + geometry.sections.channel_scales, FloatType::kFloat32, row);
  const double factor = grouped ? normalising_factor(format.scale, channel_scale) : 1;
  for (std::int64_t slot = 0; slot < geometry.slots(); ++slot) {
    const std::int64_t index = row * info.groups + geometry.plan.slot_group[slot];
    const float stored =
        grouped ? load_scale(packed + geometry.scale_offset(row, slot), info.scale_type, 0)
                : channel_scale;
    store_scale(weight.scales.data(), info.scale_type, index, static_cast<float>(stored / factor));
    if (format.zero_points) {
      weight.zero_points[index] =
          std::to_integer<std::uint8_t>(packed[geometry.zero_point_offset(row, slot)]);
    }
  }
}

// The bytes may have been through anything, and these are used as indices.
std::vector<std::int32_t> read_indices(const std::byte* source, std::int64_t count,
                                       std::int32_t lowest, std::int64_t end) {
  std::vector<std::int32_t> indices(count);
  std::memcpy(indices.data(), source, indices.size() * sizeof(std::int32_t));
  for (const std::int32_t index : indices) {
    require(index >= lowest && index < end,
            "unpack: the packed bytes are damaged: an index must be below ", end, ", got ", index);
  }
  return indices;
}

ColumnPlan stored_plan(const PackedView& packed, const Sections& sections) {
  const PackedLayout& layout = packed.layout;
  if (!layout.gathers) return plan_columns(layout.info, {});
  const std::byte* const bytes = packed.bytes.data();
  return {
      .slot_size = layout.slot_size,
      .slot_group = read_indices(bytes + sections.slot_groups, layout.slots, 0, layout.info.groups),
      .source_column = read_indices(bytes + sections.source_columns, sections.positions, kNoColumn,
                                    layout.info.k)};
}

}  // namespace

std::size_t packed_bytes(const PackedLayout& layout) { return Sections(layout).end; }

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  const Geometry geometry{weight.info, Sections(layout),
                          plan_columns(weight.info, weight.group_index)};
  const Sections& sections = geometry.sections;
  std::ranges::fill(packed.subspan(sections.channel_scales), std::byte{0});
  if (layout.gathers) {
    std::ranges::copy(std::as_bytes(std::span(geometry.plan.source_column)),
                      packed.data() + sections.source_columns);
    std::ranges::copy(std::as_bytes(std::span(geometry.plan.slot_group)),
                      packed.data() + sections.slot_groups);
  }
  run_parallel(parallel_for, sections.strips, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> scales(weight.info.groups);
    for (std::int64_t row = begin * kStripChannels;
         row < std::min(end * kStripChannels, weight.info.n); ++row) {
      if (row % kStripChannels == 0) {
        std::fill_n(packed.data() + geometry.record_offset(row, 0), sections.record_offset(1, 0),
                    std::byte{0});
      }
      if (row % 2 == 0) pack_codes(weight, geometry, row, packed.data());
      pack_scales(weight, geometry, row, scales, packed.data());
    }
  });
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  const Sections sections(packed.layout);
  const Geometry geometry{packed.layout.info, sections, stored_plan(packed, sections)};
  if (geometry.info.has_group_index) {
    for (std::int64_t position = 0; position < sections.positions; ++position) {
      const std::int32_t column = geometry.plan.source_column[position];
      if (column == kNoColumn) continue;
      weight.group_index[column] = geometry.plan.slot_group[position / geometry.plan.slot_size];
    }
  }
  run_parallel(parallel_for, sections.strips, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin * kStripChannels;
         row < std::min(end * kStripChannels, geometry.info.n); ++row) {
      if (row % 2 == 0) unpack_codes(packed.bytes.data(), geometry, row, weight);
      unpack_scales(packed.bytes.data(), geometry, row, weight);
    }
  });
}

}  // namespace needlefish::cuda
