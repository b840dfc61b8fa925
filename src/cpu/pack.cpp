// Portable weights to panels and back, one channel at a time.
#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <vector>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "cpu/backend.h"
#include "cpu/packed_layout.h"
#include "cpu/panel.h"

namespace needlefish::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

using Word = std::uint32_t;

constexpr std::int64_t kQuadPositions = sizeof(Word);  // Of 8-bit codes.

// A channel within its panel, and where its parts lie there.
class Lane {
 public:
  Lane(const Sections& sections, const WeightInfo& info, std::int64_t channel)
      : panel_(channel / kPanelChannels * sections.panel_size),
        scales_(panel_ + sections.scales),
        zero_points_(panel_ + sections.zero_points),
        scale_size_(size_of(info.scale_type)),
        zero_point_size_(zero_point_size(info)),
        group_zero_points_size_(sections.zero_points_size),
        lane_(channel % kPanelChannels) {}

  [[nodiscard]] std::int64_t byte(std::int64_t position) const {
    return panel_ + position * kPanelChannels + lane_;
  }
  [[nodiscard]] std::int64_t quad(std::int64_t position) const {
    return panel_ + position * kPanelChannels + lane_ * kQuadPositions;
  }
  [[nodiscard]] std::int64_t word(std::int64_t position) const {
    return panel_ +
           (position / kWordPositions * kPanelChannels + lane_) * std::int64_t{sizeof(Word)};
  }
  [[nodiscard]] std::int64_t scale(std::int64_t group) const {
    return scales_ + (group * kPanelChannels + lane_) * scale_size_;
  }
  [[nodiscard]] std::int64_t zero_point(std::int64_t group) const {
    const std::int64_t element = zero_point_is_nibble() ? lane_ % kNibbleRowBytes : lane_;
    return zero_points_ + group * group_zero_points_size_ + element * zero_point_size_;
  }
  [[nodiscard]] bool zero_point_is_nibble() const {
    return group_zero_points_size_ == kNibbleRowBytes;
  }
  [[nodiscard]] int nibble_shift() const { return lane_ < kNibbleRowBytes ? 0 : 4; }

 private:
  std::int64_t panel_;
  std::int64_t scales_;
  std::int64_t zero_points_;
  std::int64_t scale_size_;
  std::int64_t zero_point_size_;
  std::int64_t group_zero_points_size_;
  std::int64_t lane_;
};

// Fixed sizes let each copy be one move.
void copy_element(void* target, const void* source, int size) {
  if (size == 1) {
    std::memcpy(target, source, 1);
  } else if (size == 2) {
    std::memcpy(target, source, 2);
  } else {
    std::memcpy(target, source, 4);
  }
}

template <typename Element>
void write_section(std::span<const Element> array, std::span<std::byte> packed,
                   std::int64_t offset) {
  std::ranges::copy(std::as_bytes(array), packed.subspan(offset).begin());
}

template <typename Element>
void read_section(std::span<const std::byte> packed, std::int64_t offset,
                  std::span<Element> array) {
  std::ranges::copy(packed.subspan(offset, array.size_bytes()),
                    std::as_writable_bytes(array).begin());
}

// Positions with no column keep the code that `ordered` has there: x is zero at those.
void order_codes(std::span<const std::uint8_t> codes, std::span<const std::int32_t> source_column,
                 std::span<std::uint8_t> ordered) {
  if (source_column.empty()) std::ranges::copy(codes, ordered.begin());
  for (std::size_t position = 0; position < source_column.size(); ++position) {
    if (source_column[position] != kNoColumn) ordered[position] = codes[source_column[position]];
  }
}

void restore_codes(std::span<const std::uint8_t> ordered,
                   std::span<const std::int32_t> source_column, std::span<std::uint8_t> codes) {
  if (source_column.empty()) std::ranges::copy(ordered.first(codes.size()), codes.begin());
  for (std::size_t position = 0; position < source_column.size(); ++position) {
    if (source_column[position] != kNoColumn) codes[source_column[position]] = ordered[position];
  }
}

void write_words(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kWordPositions) {
    std::uint64_t codes = 0;
    std::memcpy(&codes, &ordered[position], sizeof codes);
    const auto word = static_cast<Word>(codes | (codes >> 28));
    std::memcpy(&packed[lane.word(position)], &word, sizeof word);
  }
}

void read_words(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kWordPositions) {
    Word word = 0;
    std::memcpy(&word, &packed[lane.word(position)], sizeof word);
    const std::uint64_t codes = (word | (std::uint64_t{word} << 28)) & 0x0F0F0F0F0F0F0F0F;
    std::memcpy(&ordered[position], &codes, sizeof codes);
  }
}

void write_bytes(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t position = 0; position < std::ssize(ordered); ++position) {
    packed[lane.byte(position)] = std::byte{ordered[position]};
  }
}

void read_bytes(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t position = 0; position < std::ssize(ordered); ++position) {
    ordered[position] = std::to_integer<std::uint8_t>(packed[lane.byte(position)]);
  }
}

void write_quads(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kQuadPositions) {
    std::memcpy(&packed[lane.quad(position)], &ordered[position], kQuadPositions);
  }
}

void read_quads(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kQuadPositions) {
    std::memcpy(&ordered[position], &packed[lane.quad(position)], kQuadPositions);
  }
}

struct CodeLayout {
  decltype(&write_words) write;
  decltype(&read_words) read;
};

CodeLayout code_layout(const Scheme& scheme) {
  if (takes_nibbles(scheme.weight)) return {write_words, read_words};
  if (multiplies_integers(scheme)) return {write_quads, read_quads};
  return {write_bytes, read_bytes};
}

void write_groups(const QuantizedView& weight, std::int64_t channel, Lane lane,
                  std::span<std::byte> packed) {
  const WeightInfo info = weight.info;
  const int scale_size = size_of(info.scale_type);
  const int zero_size = zero_point_size(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    const std::int64_t index = channel * info.groups + group;
    copy_element(&packed[lane.scale(group)], &weight.scales[index * scale_size], scale_size);
    if (lane.zero_point_is_nibble()) {
      packed[lane.zero_point(group)] |= std::byte{weight.zero_points[index]} << lane.nibble_shift();
    } else if (zero_size != 0) {
      copy_element(&packed[lane.zero_point(group)], &weight.zero_points[index * zero_size],
                   zero_size);
    }
  }
}

void read_groups(const PackedView& packed, std::int64_t channel, Lane lane,
                 const QuantizedBuffers& weight) {
  const WeightInfo info = packed.layout.info;
  const int scale_size = size_of(info.scale_type);
  const int zero_size = zero_point_size(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    const std::int64_t index = channel * info.groups + group;
    copy_element(&weight.scales[index * scale_size], &packed.bytes[lane.scale(group)], scale_size);
    if (lane.zero_point_is_nibble()) {
      const std::byte pair = packed.bytes[lane.zero_point(group)];
      weight.zero_points[index] = std::to_integer<int>(pair >> lane.nibble_shift()) & 0xF;
    } else if (zero_size != 0) {
      copy_element(&weight.zero_points[index * zero_size], &packed.bytes[lane.zero_point(group)],
                   zero_size);
    }
  }
}

}  // namespace

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  const Sections sections(layout);
  const ColumnPlan plan = plan_columns(info, weight.group_index);
  write_section(std::span(plan.slot_group), packed, sections.slot_group);
  write_section(std::span(plan.source_column), packed, sections.source_column);
  write_section(weight.channel_scales, packed, sections.channel_scales);
  write_section(weight.input_scale, packed, sections.input_scale);
  write_section(weight.input_zero_point, packed, sections.input_zero_point);

  const auto write_codes = code_layout(info.scheme).write;
  run_parallel(parallel_for, sections.panels, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions, zero_code(info.scheme.weight));
    for (std::int64_t panel = begin; panel < end; ++panel) {
      std::ranges::fill(packed.subspan(panel * sections.panel_size, sections.panel_size),
                        std::byte{0});
      const std::int64_t end_channel = std::min((panel + 1) * kPanelChannels, info.n);
      for (std::int64_t channel = panel * kPanelChannels; channel < end_channel; ++channel) {
        const Lane lane(sections, info, channel);
        order_codes(weight.codes.subspan(channel * info.k, info.k), plan.source_column, ordered);
        write_codes(ordered, lane, packed);
        write_groups(weight, channel, lane, packed);
      }
    }
  });
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  const WeightInfo& info = packed.layout.info;
  const Sections sections(packed.layout);
  const ColumnTables tables = read_column_tables("unpack", packed);
  read_section(packed.bytes, sections.channel_scales, weight.channel_scales);
  read_section(packed.bytes, sections.input_scale, weight.input_scale);
  read_section(packed.bytes, sections.input_zero_point, weight.input_zero_point);
  if (info.has_group_index) {
    for (std::int64_t position = 0; position < sections.positions; ++position) {
      const std::int32_t column = tables.source_column[position];
      if (column == kNoColumn) continue;
      weight.group_index[column] = tables.slot_group[position / packed.layout.slot_size];
    }
  }

  const auto read_codes = code_layout(info.scheme).read;
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions);
    for (std::int64_t channel = begin; channel < end; ++channel) {
      const Lane lane(sections, info, channel);
      read_codes(packed.bytes, lane, ordered);
      restore_codes(ordered, tables.source_column, weight.codes.subspan(channel * info.k, info.k));
      read_groups(packed, channel, lane, weight);
    }
  });
}

}  // namespace needlefish::cpu
