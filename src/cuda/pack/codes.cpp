// Moves codes between a portable weight's rows and its records, compressing any 2:4 pattern.
#include <algorithm>
#include <array>
#include <cstring>

#include "core/codes.h"
#include "core/sparsity.h"
#include "cuda/pack/arrangements.h"
#include "cuda/pack/rows.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::kQuadInputs;
using layout::kRecordInputs;
using layout::RecordFormat;

// A sparse record of a pair of channels.
class Quads {
 public:
  Quads(const Geometry& geometry, std::span<const std::uint8_t> zero_points, std::int64_t even_row,
        std::int64_t record)
      : geometry_(geometry), zero_points_(zero_points), even_row_(even_row), record_(record) {}

  // Leaves only the kept half of `codes`, and writes their sparsity metadata.
  void compress(CodePair& codes, std::byte* record) const {
    CodePair kept{};
    PatternPair metadata;
    for (auto& row : metadata) row.fill(layout::quad_pattern(0, 1));
    for_each_slot([&](int i, std::uint8_t zero, int first, int count) {
      compress_quads(geometry_.info.scheme.weight, zero, std::span(codes[i]).subspan(first, count),
                     &kept[i][first / 2], &metadata[i][first / kQuadInputs]);
    });
    codes = kept;
    std::array<std::uint64_t, 4> lanes{};
    for_each_quad([&](int i, int quad, layout::MetadataPlace place) {
      lanes[place.lane] |= std::uint64_t{metadata[i][quad]} << place.bit;
    });
    std::memcpy(record + lanes_offset(), lanes.data(), sizeof lanes);
  }

  void expand(const std::byte* record, CodePair& codes) const {
    std::array<std::uint64_t, 4> lanes{};
    std::memcpy(lanes.data(), record + lanes_offset(), sizeof lanes);
    PatternPair metadata;
    for_each_quad([&](int i, int quad, layout::MetadataPlace place) {
      metadata[i][quad] = lanes[place.lane] >> place.bit & 0xf;
    });
    const CodePair kept = codes;
    for_each_slot([&](int i, std::uint8_t zero, int first, int count) {
      expand_quads(zero, &kept[i][first / 2], &metadata[i][first / kQuadInputs],
                   std::span(codes[i]).subspan(first, count));
    });
  }

 private:
  static constexpr int kQuads = kRecordInputs / kQuadInputs;
  using PatternPair = std::array<std::array<std::uint8_t, kQuads>, 2>;

  [[nodiscard]] int lanes_offset() const {
    const int channel = Geometry::channel_of(even_row_);
    return metadata_offset(geometry_.sections.format, channel / layout::kSlabChannels,
                           channel % layout::kSlabChannels * 2);
  }

  template <class Visit>
  void for_each_quad(Visit visit) const {
    for (int i = 0; i < 2; ++i) {
      for (int quad = 0; quad < kQuads; ++quad) {
        visit(i, quad, metadata_place(geometry_.sections.format.code, i, quad));
      }
    }
  }

  // Calls visit(channel, its zero, first position, count) for the columns at the start of each
  // slot.
  template <class Visit>
  void for_each_slot(Visit visit) const {
    const ColumnPlan& plan = geometry_.plan;
    for (int first = 0; first < kRecordInputs; first += plan.slot_size) {
      const std::int64_t position = record_ * kRecordInputs + first;
      if (position >= geometry_.sections.positions) return;
      std::int64_t count =
          std::min<std::int64_t>(plan.slot_size, geometry_.sections.positions - position);
      while (!plan.source_column.empty() && count > 0 &&
             plan.source_column[position + count - 1] == kNoColumn) {
        count -= kQuadInputs;
      }
      const std::int32_t group = plan.slot_group[position / plan.slot_size];
      for (int i = 0; i < 2 && even_row_ + i < geometry_.info.n; ++i) {
        visit(i, zero_code_of(geometry_.info, zero_points_, even_row_ + i, group), first,
              static_cast<int>(count));
      }
    }
  }

  const Geometry& geometry_;
  std::span<const std::uint8_t> zero_points_;
  std::int64_t even_row_;
  std::int64_t record_;
};

// What is added to each code as it is stored. Int8 codes that wgmma reads directly become signed.
// Symmetric integers get their format's middle, which moves only those that are not squeezed.
int stored_offset(const Geometry& geometry) {
  const Scheme& scheme = geometry.info.scheme;
  if (geometry.sections.format.code == Code::kInt8Direct) return -middle_code(scheme.weight);
  if (!is_integer(scheme.weight) || scheme.zero_points != ZeroPoints::kNone) return 0;
  return middle_code(geometry.sections.format) - middle_code(scheme.weight);
}

void add_to_all(CodePair& codes, int offset) {
  if (offset == 0) return;
  for (auto& row : codes) {
    for (std::uint8_t& code : row) code += offset;
  }
}

std::int64_t positions_in(const Geometry& geometry, std::int64_t record) {
  return std::min<std::int64_t>(kRecordInputs,
                                geometry.sections.positions - record * kRecordInputs);
}

// Takes a record's codes from their row. Padding meets zeros in x, so any code would do for it.
void gather(const std::uint8_t* row, const Geometry& geometry, std::int64_t record,
            CodePair::value_type& codes) {
  const std::int64_t first = record * kRecordInputs;
  const std::int64_t count = positions_in(geometry, record);
  const std::span<const std::int32_t> columns = geometry.plan.source_column;
  if (columns.empty() && count == kRecordInputs) {
    std::memcpy(codes.data(), row + first, kRecordInputs);
    return;
  }
  codes = {};
  for (std::int64_t position = 0; position < count; ++position) {
    const std::int64_t column = columns.empty() ? first + position : columns[first + position];
    if (column != kNoColumn) codes[position] = row[column];
  }
}

}  // namespace

void pack_codes(const QuantizedView& weight, std::span<const std::uint8_t> row_codes,
                const Geometry& geometry, std::int64_t even_row, std::byte* packed) {
  const RecordFormat format = geometry.sections.format;
  const auto write = arrangement_of(format).write;
  const std::int64_t rows = std::min<std::int64_t>(2, weight.info.n - even_row);
  const int offset = stored_offset(geometry);
  CodePair codes{};
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    for (std::int64_t i = 0; i < 2; ++i) {
      if (i < rows) {
        gather(&row_codes[i * weight.info.k], geometry, record, codes[i]);
      } else {
        codes[i] = {};
      }
    }
    std::byte* const bytes = packed + geometry.record_offset(even_row, record);
    if (format.is_sparse)
      Quads(geometry, weight.zero_points, even_row, record).compress(codes, bytes);
    add_to_all(codes, offset);
    write(format, codes, Geometry::channel_of(even_row), bytes);
  }
}

void unpack_codes(const std::byte* packed, const Geometry& geometry, std::int64_t even_row,
                  const QuantizedBuffers& weight) {
  const RecordFormat format = geometry.sections.format;
  const auto read = arrangement_of(format).read;
  const std::int64_t rows = std::min<std::int64_t>(2, geometry.info.n - even_row);
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    const std::int64_t first = record * kRecordInputs;
    const std::int64_t count = positions_in(geometry, record);
    const std::byte* const bytes = packed + geometry.record_offset(even_row, record);
    CodePair codes = read(format, bytes, Geometry::channel_of(even_row));
    add_to_all(codes, -stored_offset(geometry));
    if (format.is_sparse)
      Quads(geometry, weight.zero_points, even_row, record).expand(bytes, codes);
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

}  // namespace needlefish::cuda
