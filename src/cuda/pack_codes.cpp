#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "core/codes.h"
#include "cuda/pack_rows.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::kRecordInputs;

// One record of the two channels that share words, a byte for each code.
using CodePair = std::array<std::array<std::uint8_t, kRecordInputs>, 2>;

// Only the width of a code decides its place, so kCode stands for all of that width.
template <Code kCode>
struct Fragments {
  static constexpr int kLoadSteps = load_steps(kCode);
  static constexpr unsigned kMask = (1U << bits_of(kCode)) - 1;
  using Bits = std::conditional_t<step_words(kCode) == 1, std::uint32_t, std::uint64_t>;

  // Calls visit(byte offset in the record, first input) for each fragment of an even channel.
  template <class Visit>
  static void for_each(int channel, Visit visit) {
    const int slab = channel / layout::kSlabChannels;
    const int first_lane = channel % layout::kSlabChannels * 2;
    for (int lane = first_lane; lane < first_lane + 4; ++lane) {
      for (int step = 0; step < layout::kRecordSteps; ++step) {
        visit(layout::codes_offset({.code = kCode}, slab, step / kLoadSteps, lane) +
                  step % kLoadSteps * sizeof(Bits),
              step * layout::kStepInputs + layout::lane_column(lane));
      }
    }
  }

  static void write(const CodePair& codes, int channel, std::byte* record) {
    for_each(channel, [&](std::size_t offset, int input) {
      Bits bits = 0;
      for (int code = 0; code < layout::kFragmentCodes; ++code) {
        const int i = code / 2;
        bits |=
            Bits{codes[layout::register_channel(i)][input + layout::register_input(i, code % 2)]}
            << code_position(kCode, i, code % 2);
      }
      std::memcpy(record + offset, &bits, sizeof bits);
    });
  }

  static CodePair read(const std::byte* record, int channel) {
    CodePair codes;
    for_each(channel, [&](std::size_t offset, int input) {
      Bits bits = 0;
      std::memcpy(&bits, record + offset, sizeof bits);
      for (int code = 0; code < layout::kFragmentCodes; ++code) {
        const int i = code / 2;
        codes[layout::register_channel(i)][input + layout::register_input(i, code % 2)] =
            bits >> code_position(kCode, i, code % 2) & kMask;
      }
    });
    return codes;
  }
};

// Symmetric codes of 2 or 3 bits move up to have the middle that 4-bit ones have.
int widening_offset(const Scheme& scheme) {
  const bool moves = code_bits(scheme.weight) < 4 && scheme.zero_points == ZeroPoints::kNone;
  return moves ? middle_code(WeightElement::kInt4) - middle_code(scheme.weight) : 0;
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

}  // namespace

void pack_codes(const QuantizedView& weight, const Geometry& geometry, std::int64_t even_row,
                std::byte* packed) {
  const auto write = bits_of(geometry.sections.format.code) == 4 ? Fragments<Code::kInt4>::write
                                                                 : Fragments<Code::kInt8>::write;
  const std::int64_t rows = std::min<std::int64_t>(2, weight.info.n - even_row);
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    const std::int64_t first = record * kRecordInputs;
    const std::int64_t count = positions_in(geometry, record);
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
    add_to_all(codes, widening_offset(weight.info.scheme));
    write(codes, Geometry::channel_of(even_row), packed + geometry.record_offset(even_row, record));
  }
}

void unpack_codes(const std::byte* packed, const Geometry& geometry, std::int64_t even_row,
                  const QuantizedBuffers& weight) {
  const auto read = bits_of(geometry.sections.format.code) == 4 ? Fragments<Code::kInt4>::read
                                                                : Fragments<Code::kInt8>::read;
  const std::int64_t rows = std::min<std::int64_t>(2, geometry.info.n - even_row);
  for (std::int64_t record = 0; record < geometry.sections.strip_records; ++record) {
    const std::int64_t first = record * kRecordInputs;
    const std::int64_t count = positions_in(geometry, record);
    CodePair codes =
        read(packed + geometry.record_offset(even_row, record), Geometry::channel_of(even_row));
    add_to_all(codes, -widening_offset(geometry.info.scheme));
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
