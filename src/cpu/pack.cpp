// Portable weights to panels and back, one channel at a time.
#include <algorithm>
#include <array>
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
#include "cpu/backend.h"
#include "cpu/bundles.h"
#include "cpu/pack_groups.h"
#include "cpu/packed_layout.h"
#include "cpu/panel.h"

namespace needlefish::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

using Word = std::uint32_t;

// A channel within its panel, and where its codes lie there.
class Lane {
 public:
  Lane(const Sections& sections, std::int64_t channel)
      : panel_(channel / kPanelChannels * sections.panel_size), lane_(channel % kPanelChannels) {}

  // Channels take turns, with `size` bytes each. `offset` counts bytes along this one's codes.
  [[nodiscard]] std::int64_t unit(std::int64_t offset, std::int64_t size) const {
    return panel_ + offset * kPanelChannels + lane_ * size;
  }
  [[nodiscard]] std::int64_t word(std::int64_t row) const {
    return unit(row * kWordBytes, kWordBytes);
  }

 private:
  std::int64_t panel_;
  std::int64_t lane_;
};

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
void write_nibbles(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kWordPositions) {
    std::uint64_t codes = 0;
    std::memcpy(&codes, &ordered[position], sizeof codes);
    const auto word = static_cast<Word>(codes | (codes >> 28));
    std::memcpy(&packed[lane.word(position / kWordPositions)], &word, sizeof word);
  }
}

void read_nibbles(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t position = 0; position < std::ssize(ordered); position += kWordPositions) {
    Word word = 0;
    std::memcpy(&word, &packed[lane.word(position / kWordPositions)], sizeof word);
    const std::uint64_t codes = (word | (std::uint64_t{word} << 28)) & 0x0F0F0F0F0F0F0F0F;
    std::memcpy(&ordered[position], &codes, sizeof codes);
  }
}

// In each byte, the bits below `count`.
constexpr Word low_bits(int count) { return ((1U << count) - 1) * kEachByte; }

template <int kBits>
void write_narrow(std::span<const std::uint8_t> ordered, Lane lane, std::span<std::byte> packed) {
  for (std::int64_t first = 0; first < std::ssize(ordered); first += kCycleCodes) {
    std::array<Word, kCycleCodes / kQuadPositions> quads{};
    std::memcpy(quads.data(), &ordered[first], std::min(kCycleCodes, std::ssize(ordered) - first));
    std::array<Word, kBits + 1> words{};  // The last takes only zeros.
    for (int quad = 0; quad < std::ssize(quads); ++quad) {
      const int row = quad * kBits / 8;
      const int room = 8 - quad * kBits % 8;
      words[row] |= (quads[quad] & low_bits(room)) << (8 - room);
      words[row + 1] |= (quads[quad] & ~low_bits(room)) >> room;
    }
    for (int row = 0; row < kBits; ++row) {
      std::memcpy(&packed[lane.word(first / kCycleCodes * kBits + row)], &words[row], sizeof(Word));
    }
  }
}

template <int kBits>
void read_narrow(std::span<const std::byte> packed, Lane lane, std::span<std::uint8_t> ordered) {
  for (std::int64_t first = 0; first < std::ssize(ordered); first += kCycleCodes) {
    std::array<Word, kBits + 1> words{};
    for (int row = 0; row < kBits; ++row) {
      std::memcpy(&words[row], &packed[lane.word(first / kCycleCodes * kBits + row)], sizeof(Word));
    }
    std::array<Word, kCycleCodes / kQuadPositions> quads{};
    for (int quad = 0; quad < std::ssize(quads); ++quad) {
      const int row = quad * kBits / 8;
      const int room = 8 - quad * kBits % 8;
      const Word low = words[row] >> (8 - room) & low_bits(room);
      quads[quad] = (low | (words[row + 1] << room & ~low_bits(room))) & low_bits(kBits);
    }
    std::memcpy(&ordered[first], quads.data(), std::min(kCycleCodes, std::ssize(ordered) - first));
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
  decltype(&write_nibbles) write;
  decltype(&read_nibbles) read;
};

CodeLayout code_layout(const WeightInfo& info, const Sections& sections) {
  if (sections.code_bits == 2) return {write_narrow<2>, read_narrow<2>};
  if (sections.code_bits == 3) return {write_narrow<3>, read_narrow<3>};
  if (sections.code_bits == 4) return {write_nibbles, read_nibbles};
  if (sections.code_bits == 5) return {write_narrow<5>, read_narrow<5>};
  if (sections.code_bits == 6) return {write_narrow<6>, read_narrow<6>};
  if (multiplies_integers(info.scheme) || has_bfloat16_codes(info) || code_size(info) == 4) {
    return {write_units<4>, read_units<4>};
  }
  if (code_size(info) == 2) return {write_units<2>, read_units<2>};
  return {write_units<1>, read_units<1>};
}

// Of the codes as integer products take them.
void write_code_sums(const PackedLayout& layout, std::span<const std::uint8_t> ordered,
                     std::int64_t channel, std::span<std::byte> code_sums) {
  const std::span values = traits_of(layout.info.scheme.weight).values;
  const auto add = [=](Word sum, std::uint8_t code) {
    return sum + (values.empty() ? code : static_cast<Word>(values[code] + kByteZero));
  };
  const std::int64_t runs = count_runs(layout);
  const std::int64_t run_size = std::ssize(ordered) / runs;
  for (std::int64_t run = 0; run < runs; ++run) {
    const std::span codes = ordered.subspan(run * run_size, run_size);
    const Word sum = std::accumulate(codes.begin(), codes.end(), Word{0}, add);
    const std::int64_t index =
        (channel / kPanelChannels * runs + run) * kPanelChannels + channel % kPanelChannels;
    std::memcpy(&code_sums[index * sizeof sum], &sum, sizeof sum);
  }
}

// Takes the codes from `read_codes`, a panel at a time, or from the weight if that is empty.
void pack_panels(const QuantizedView& weight, const CodeReader& read_codes,
                 const PackedLayout& layout, std::span<std::byte> packed,
                 const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  const Sections sections(layout);
  const ColumnPlan plan = plan_columns(layout, weight.group_index);
  write_section(std::span(plan.slot_group), packed, sections.slot_group);
  write_section(std::span(plan.source_column), packed, sections.source_column);
  write_section(weight.channel_scales, packed, sections.channel_scales);
  write_section(weight.input_scale, packed, sections.input_scale);
  write_section(weight.input_zero_point, packed, sections.input_zero_point);

  const std::span code_sums = packed.subspan(sections.code_sums);
  std::ranges::fill(code_sums, std::byte{0});

  const std::int64_t row_size = info.k * code_size(info);
  const auto write_codes = code_layout(info, sections).write;
  run_parallel(parallel_for, sections.panels, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions * code_size(info),
                                      zero_code(info.scheme.weight));
    std::vector<std::uint8_t> read(read_codes ? kPanelChannels * row_size : 0);
    for (std::int64_t panel = begin; panel < end; ++panel) {
      std::ranges::fill(packed.subspan(panel * sections.panel_size, sections.panel_size),
                        std::byte{0});
      const std::int64_t first = panel * kPanelChannels;
      const std::int64_t count = std::min(kPanelChannels, info.n - first);
      if (read_codes) read_codes(first, std::span(read).first(count * row_size));
      const std::span<const std::uint8_t> codes =
          read_codes ? read : weight.codes.subspan(first * row_size);
      for (std::int64_t channel = first; channel < first + count; ++channel) {
        order_codes(codes.subspan((channel - first) * row_size, row_size), plan.source_column,
                    ordered);
        if (info.scheme.sparsity == Sparsity::kWeights) {
          write_bundles(weight, plan, sections.code_bits, channel, ordered,
                        &packed[panel * sections.panel_size]);
        } else {
          write_codes(ordered, Lane(sections, channel), packed);
        }
        write_groups(weight, sections, channel, packed);
        if (stores_code_sums(info)) write_code_sums(layout, ordered, channel, code_sums);
      }
    }
  });
}

}  // namespace

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  pack_panels(weight, {}, layout, packed, parallel_for);
  if (!has_bfloat16_codes(weight.info)) return;
  const float least = least_bfloat16(weight.codes.data(), weight.info.n * weight.info.k);
  write_section(std::span(&least, 1), packed, Sections(layout).least_weight);
}

void pack_as_read(const QuantizedView& without_codes, const CodeReader& read_codes,
                  const PackedLayout& layout, std::span<std::byte> packed,
                  const ParallelFor& parallel_for) {
  pack_panels(without_codes, read_codes, layout, packed, parallel_for);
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

  const auto read_codes = code_layout(info, sections).read;
  const std::int64_t row_size = info.k * code_size(info);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> ordered(sections.positions * code_size(info));
    for (std::int64_t channel = begin; channel < end; ++channel) {
      read_groups(packed, sections, channel, weight, channel);
      if (info.scheme.sparsity == Sparsity::kWeights) {
        const std::byte* const panel =
            &packed.bytes[channel / kPanelChannels * sections.panel_size];
        read_bundles(panel, info, sections.code_bits, weight.zero_points, tables.slot_group,
                     channel, ordered);
      } else {
        read_codes(packed.bytes, Lane(sections, channel), ordered);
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
      const Lane lane(sections, call.indices[token]);
      read_groups(call.weight, sections, call.indices[token], row.buffers(), 0);
      code_layout(info, sections).read(call.weight.bytes, lane, ordered);
      restore_codes(ordered, {}, row.codes);
      dequantize(row.view(), call.type,
                 {static_cast<std::byte*>(call.y) + token * row_bytes, row_bytes});
    }
  };
  run_parallel(context.parallel_for, std::ssize(call.indices), look_up);
}

}  // namespace needlefish::cpu
