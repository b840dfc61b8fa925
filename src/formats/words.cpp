#include "formats/words.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "files store little-endian words");

// Work goes by tiles that stay in the L1 cache, since most layouts transpose.
constexpr std::int64_t kTileLines = 32;
constexpr std::int64_t kTileFields = 320;  // Whole words in every order and width.
constexpr std::int64_t kTileWords = kTileFields / 4;

// A run is the fewest fields that fill whole words.
template <int Bits, FieldOrder Order>
struct Run {
  static constexpr bool kStraddles = Bits == 3 && Order == FieldOrder::kStream;
  static constexpr int kFields = kStraddles ? 32 : 32 / Bits;
  static constexpr int kWords = kStraddles ? 3 : 1;

  static constexpr int first_bit(int field) {
    return Bits * (Order == FieldOrder::kAwq ? field / 2 + 4 * (field % 2) : field);
  }

  static void unpack(const std::uint32_t* words, std::uint8_t* fields) {
#pragma GCC unroll 32
    for (int i = 0; i < kFields; ++i) {
      const int word = first_bit(i) / 32;
      const int shift = first_bit(i) % 32;
      std::uint32_t field = words[word] >> shift;
      if (shift + Bits > 32) field |= words[word + 1] << (32 - shift);
      fields[i] = static_cast<std::uint8_t>(field & ((1U << Bits) - 1));
    }
  }

  static void pack(const std::uint8_t* fields, std::uint32_t* words) {
    std::array<std::uint32_t, kWords> run{};
#pragma GCC unroll 32
    for (int i = 0; i < kFields; ++i) {
      const int word = first_bit(i) / 32;
      const int shift = first_bit(i) % 32;
      const std::uint32_t field = fields[i];
      run[word] |= field << shift;
      if (shift + Bits > 32) run[word + 1] |= field >> (32 - shift);
    }
    std::ranges::copy(run, words);
  }
};

template <typename Task>
void with_run(const WordLayout& layout, const Task& task) {
  if (layout.order == FieldOrder::kAwq) return task(Run<4, FieldOrder::kAwq>{});
  if (layout.order == FieldOrder::kTenAWord) return task(Run<3, FieldOrder::kTenAWord>{});
  if (layout.bits == 2) return task(Run<2, FieldOrder::kStream>{});
  if (layout.bits == 3) return task(Run<3, FieldOrder::kStream>{});
  if (layout.bits == 4) return task(Run<4, FieldOrder::kStream>{});
  task(Run<8, FieldOrder::kStream>{});
}

std::int64_t line_count(const WordLayout& layout) {
  return layout.field_lines == Axis::kAlongRows ? layout.rows : layout.columns;
}

std::int64_t line_fields(const WordLayout& layout) {
  return layout.field_lines == Axis::kAlongRows ? layout.columns : layout.rows;
}

std::int64_t words_for(const WordLayout& layout, std::int64_t fields) {
  if (layout.order == FieldOrder::kTenAWord) return divide_up(fields, 10);
  return divide_up(fields * layout.bits, 32);
}

// The part of a matrix, of fields or of words, that a tile covers.
struct Window {
  std::int64_t lines = 0;
  std::int64_t length = 0;  // Of each line.
  std::int64_t start = 0;   // The index of its first element.
  std::int64_t row_stride = 0;
  Axis axis = Axis::kAlongRows;

  // Calls visit(line, position, index), in the order of the matrix's memory.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    const auto [line_total, line_length, first, stride, along] = *this;  // Bytes alias anything.
    if (along == Axis::kAlongRows) {
      for (std::int64_t line = 0; line < line_total; ++line) {
        for (std::int64_t i = 0; i < line_length; ++i) visit(line, i, first + line * stride + i);
      }
    } else {
      for (std::int64_t i = 0; i < line_length; ++i) {
        for (std::int64_t line = 0; line < line_total; ++line) {
          visit(line, i, first + i * stride + line);
        }
      }
    }
  }
};

struct Tile {
  Window field_window;
  Window word_window;
  std::array<std::array<std::uint8_t, kTileFields>, kTileLines> fields{};
  std::array<std::array<std::uint32_t, kTileWords>, kTileLines> words{};
};

template <typename Task>
void for_each_tile(const WordLayout& layout, const ParallelFor& parallel_for, const Task& task) {
  const std::int64_t lines = line_count(layout);
  const std::int64_t fields = line_fields(layout);
  const std::int64_t tiles_a_line = divide_up(fields, kTileFields);
  const std::int64_t tiles = divide_up(lines, kTileLines) * tiles_a_line;
  run_parallel(parallel_for, tiles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t line = index / tiles_a_line * kTileLines;
      const auto window = [&](Axis axis, std::int64_t total, std::int64_t step) {
        const std::int64_t first = index % tiles_a_line * step;
        const bool along = axis == Axis::kAlongRows;
        return Window{.lines = std::min(kTileLines, lines - line),
                      .length = std::min(step, total - first),
                      .start = along ? line * total + first : first * lines + line,
                      .row_stride = along ? total : lines,
                      .axis = axis};
      };
      Tile tile{
          window(layout.field_lines, fields, kTileFields),
          window(layout.word_lines, words_for(layout, fields), words_for(layout, kTileFields))};
      task(tile);
    }
  });
}

}  // namespace

StoredShape word_shape(const WordLayout& layout) {
  const std::int64_t words = words_for(layout, line_fields(layout));
  if (layout.word_lines == Axis::kAlongRows) return {line_count(layout), words, 4};
  return {words, line_count(layout), 4};
}

void unpack_words(const WordLayout& layout, std::span<const std::byte> words,
                  std::span<std::uint8_t> fields, const ParallelFor& parallel_for) {
  for_each_tile(layout, parallel_for, [&](Tile& tile) {
    tile.word_window.for_each([&tile, source = words.data(), offset = layout.word_offset](
                                  std::int64_t line, std::int64_t i, std::int64_t index) {
      std::uint32_t word = 0;
      std::memcpy(&word, source + 4 * index, 4);
      tile.words[line][i] = word + offset;
    });
    with_run(layout, [&]<typename R>(R) {
      for (std::int64_t line = 0; line < tile.field_window.lines; ++line) {
        for (int run = 0; run < kTileFields / R::kFields; ++run) {
          R::unpack(&tile.words[line][run * R::kWords], &tile.fields[line][run * R::kFields]);
        }
      }
    });
    tile.field_window.for_each(
        [&tile, target = fields.data()](std::int64_t line, std::int64_t i, std::int64_t index) {
          target[index] = tile.fields[line][i];
        });
  });
}

void pack_words(const WordLayout& layout, std::span<const std::uint8_t> fields,
                std::span<std::byte> words, const ParallelFor& parallel_for) {
  for_each_tile(layout, parallel_for, [&](Tile& tile) {
    tile.field_window.for_each(
        [&tile, source = fields.data()](std::int64_t line, std::int64_t i, std::int64_t index) {
          tile.fields[line][i] = source[index];
        });
    with_run(layout, [&]<typename R>(R) {
      for (std::int64_t line = 0; line < tile.field_window.lines; ++line) {
        for (int run = 0; run < kTileFields / R::kFields; ++run) {
          R::pack(&tile.fields[line][run * R::kFields], &tile.words[line][run * R::kWords]);
        }
      }
    });
    tile.word_window.for_each([&tile, target = words.data(), offset = layout.word_offset](
                                  std::int64_t line, std::int64_t i, std::int64_t index) {
      const std::uint32_t word = tile.words[line][i] - offset;
      std::memcpy(target + 4 * index, &word, 4);
    });
  });
}

}  // namespace needlefish::formats
