// Portable weights to panels and back, one channel at a time.
#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <numeric>
#include <vector>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "cpu/backend.h"
#include "cpu/bundles.h"
#include "cpu/packed_layout.h"
#include "cpu/panel.h"

namespace needlefish::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

using Word = std::uint32_t;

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

  // Channels take turns, with `size` bytes each. `offset` counts bytes along this one's codes.
  [[nodiscard]] std::int64_t unit(std::int64_t offset, std::int64_t size) const {
    return panel_ + offset * kPanelChannels + lane_ * size;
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

// Eight codes lie one to a byte. A shift of 32 - 4 lays the last four on the empty high nibbles of
// the first four, and the opposite shift takes them back.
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

template <int kSize>
void write_units(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t offset = 0; offset < std::ssize(ordered); offset += kSize) {
    std::memcpy(&packed[lane.unit(offset, kSize)], &ordered[offset], kSize);
  }
}

template <int kSize>
void read_units(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t offset = 0; offset < std::ssize(ordered); offset += kSize) {
    std::memcpy(&ordered[offset], &packed[lane.unit(offset, kSize)], kSize);
  }
}

struct CodeLayout {
  decltype(&write_words) write;
  decltype(&read_words) read;
};

CodeLayout code_layout(const WeightInfo& info) {
  if (takes_nibbles(info.scheme.weight)) return {write_words, read_words};
  if (multiplies_integers(info.scheme) || has_bfloat16_codes(info) || code_size(info) == 4) {
    return {write_units<4>, read_units<4>};
  }
  if (code_size(info) == 2) return {write_units<2>, read_units<2>};
  return {write_units<1>, read_units<1>};
}

void write_code_sums(std::span<const std::uint8_t> ordered, std::int64_t channel, std::int64_t runs,
                     std::span<std::byte> code_sums) {
  const std::int64_t run_size = std::ssize(ordered) / runs;
  for (std::int64_t run = 0; run < runs; ++run) {
    const std::span codes = ordered.subspan(run * run_size, run_size);
    const Word sum = std::accumulate(codes.begin(), codes.end(), Word{0});
    const std::int64_t index =
        (channel / kPanelChannels * runs + run) * kPanelChannels + channel % kPanelChannels;
    std::memcpy(&code_sums[index * sizeof sum], &sum, sizeof sum);
  }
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

void read_groups(const PackedView& packed, std::int64_t row, Lane lane,
                 const QuantizedBuffers& weight) {
  const WeightInfo info = packed.layout.info;
  const int scale_size = size_of(info.scale_type);
  const int zero_size = zero_point_size(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    const std::int64_t index = row * info.groups + group;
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
  const ColumnPlan plan = plan_columns(layout, weight.group_index);
  write_section(std::span(plan.slot_group), packed, sections.slot_group);
  write_section(std::span(plan.source_column), packed, sections.source_column);
  write_section(weight.channel_scales, packed, sections.channel_scales);
  write_section(weight.input_scale, packed, sections.input_scale);
  write_section(weight.input_zero_point, packed, sections.input_zero_point);
  if (has_bfloat16_codes(info)) {
    const float least = least_bfloat16(weight.codes.data(), info.n * info.k);
    write_section(std::span(&least, 1), packed, sections.least_weight);
  }

  const std::span code_sums = packed.subspan(sections.code_sums);
  std::ranges::fill(code_sums, std::byte{0});

  const std::int64_t row_size = info.k * code_size(info);
  const auto write_codes = code_layout(info).write;
  run_parallel(parallel_for, sections.panels, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions * code_size(info),
                                      zero_code(info.scheme.weight));
    for (std::int64_t panel = begin; panel < end; ++panel) {
      std::ranges::fill(packed.subspan(panel * sections.panel_size, sections.panel_size),
                        std::byte{0});
      const std::int64_t end_channel = std::min((panel + 1) * kPanelChannels, info.n);
      for (std::int64_t channel = panel * kPanelChannels; channel < end_channel; ++channel) {
        const Lane lane(sections, info, channel);
        order_codes(weight.codes.subspan(channel * row_size, row_size), plan.source_column,
                    ordered);
        if (info.scheme.sparsity == Sparsity::kWeights) {
          write_bundles(weight, plan, channel, ordered, &packed[panel * sections.panel_size]);
        } else {
          write_codes(ordered, lane, packed);
        }
        write_groups(weight, channel, lane, packed);
        if (stores_code_sums(info))
          write_code_sums(ordered, channel, count_runs(layout), code_sums);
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

  const auto read_codes = code_layout(info).read;
  const std::int64_t row_size = info.k * code_size(info);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions * code_size(info));
    for (std::int64_t channel = begin; channel < end; ++channel) {
      const Lane lane(sections, info, channel);
      read_groups(packed, channel, lane, weight);
      if (info.scheme.sparsity == Sparsity::kWeights) {
        const std::byte* const panel =
            &packed.bytes[channel / kPanelChannels * sections.panel_size];
        read_bundles(panel, info, weight.zero_points, tables.slot_group, channel, ordered);
      } else {
        read_codes(packed.bytes, lane, ordered);
      }
      restore_codes(ordered, tables.source_column,
                    weight.codes.subspan(channel * row_size, row_size));
    }
  });
}

// Each row is unpacked as a weight of its own, so it has the bits that dequantize gives.
void embedding(const EmbeddingCall& call, const Context& context) {
  const WeightInfo& info = call.weight.layout.info;
  for (const std::int64_t index : call.indices) {
    require(index >= 0 && index < info.n, "embedding: an index must be from 0 to ", info.n - 1,
            ", got ", index);
  }
  const Sections sections(call.weight.layout);
  WeightInfo row_info = info;
  row_info.n = 1;
  row_info.scheme = {.weight = info.scheme.weight,
                     .group_size = info.scheme.group_size,
                     .zero_points = info.scheme.zero_points};
  const auto row_bytes = static_cast<std::size_t>(info.k * size_of(call.type));
  const auto look_up = [&](std::int64_t begin, std::int64_t end) {
    QuantizedWeight row(row_info);
    std::vector<std::uint8_t> ordered(sections.positions);
    for (std::int64_t token = begin; token < end; ++token) {
      const Lane lane(sections, info, call.indices[token]);
      read_groups(call.weight, 0, lane, row.buffers());
      code_layout(info).read(call.weight.bytes, lane, ordered);
      restore_codes(ordered, {}, row.codes);
      dequantize(row.view(), call.type,
                 {static_cast<std::byte*>(call.y) + token * row_bytes, row_bytes});
    }
  };
  run_parallel(context.parallel_for, std::ssize(call.indices), look_up);
}

}  // namespace needlefish::cpu
