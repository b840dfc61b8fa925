#include "formats/words.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <iterator>
#include <type_traits>

#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "files store little-endian words");

// Work goes by tiles that stay in the L1 cache, since most layouts transpose.
constexpr std::int64_t kTileLines = 32;
constexpr std::int64_t kTileFields = 320;  // Whole words in every order and width.
constexpr std::int64_t kTileWords = kTileFields / 4;
constexpr std::size_t kGatheredRows = 64;

// A run is some fields that fill whole words: one word, or 32 fields if they straddle words.
template <int Bits, FieldOrder Order>
struct Run {
  static constexpr bool kStraddles = 32 % Bits != 0 && Order == FieldOrder::kStream;
  static constexpr int kFields = kStraddles ? 32 : 32 / Bits;
  static constexpr int kWords = kStraddles ? Bits : 1;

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
  if (layout.bits == 5) return task(Run<5, FieldOrder::kStream>{});
  if (layout.bits == 6) return task(Run<6, FieldOrder::kStream>{});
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

std::uint32_t load_word(const std::byte* words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words + 4 * index, 4);
  return word;
}

// Unpacks the fields of whole runs, of which the last may lack words.
template <typename R>
void unpack_runs(const std::byte* words, std::int64_t word_count, std::uint8_t* fields) {
  const auto* const bytes = reinterpret_cast<const std::uint8_t*>(words);
  if constexpr (std::is_same_v<R, Run<4, FieldOrder::kStream>>) {
    split_nibbles(bytes, 4 * word_count, fields);
  } else if constexpr (std::is_same_v<R, Run<8, FieldOrder::kStream>>) {
    std::copy_n(bytes, 4 * word_count, fields);
  } else {
    for (std::int64_t first = 0; first < word_count; first += R::kWords, fields += R::kFields) {
      std::array<std::uint32_t, R::kWords> run{};
      for (int i = 0; i < R::kWords && first + i < word_count; ++i) {
        run[i] = load_word(words, first + i);
      }
      R::unpack(run.data(), fields);
    }
  }
}

// Calls visit(first, begin, end) for each tile of a row that the window meets. The tile starts at
// the field `first`, and shares the fields from `begin` to `end` with the window.
template <typename Visit>
void for_each_row_tile(const RowWindow& window, const Visit& visit) {
  const std::int64_t end = window.first_column + window.columns;
  for (std::int64_t first = window.first_column / kTileFields * kTileFields; first < end;
       first += kTileFields) {
    visit(first, std::max(first, window.first_column), std::min(first + kTileFields, end));
  }
}

// Unpacks the part of a row's tile that is in the window. `words` are the tile's.
template <typename R>
void unpack_row_tile(const std::byte* words, std::int64_t word_count, std::int64_t skipped,
                     std::span<std::uint8_t> fields) {
  if (std::ssize(fields) == kTileFields) return unpack_runs<R>(words, word_count, fields.data());
  std::array<std::uint8_t, kTileFields> tile{};
  unpack_runs<R>(words, word_count, tile.data());
  std::copy_n(&tile[skipped], fields.size(), fields.begin());
}

// Each row's words are consecutive.
template <typename R>
void unpack_plain_rows(const WordLayout& layout, const std::byte* words, const RowWindow& window) {
  const std::int64_t row_words = words_for(layout, layout.columns);
  for (const RowTarget& target : window.rows) {
    for_each_row_tile(window, [&](std::int64_t first, std::int64_t begin, std::int64_t end) {
      const std::int64_t first_word = first / R::kFields * R::kWords;
      unpack_row_tile<R>(
          words + 4 * (target.row * row_words + first_word), words_for(layout, end - first),
          begin - first,
          {target.fields + (begin - window.first_column), static_cast<std::size_t>(end - begin)});
    });
  }
}

// Each row's words run down a column, so neighbouring rows are gathered together.
template <typename R>
void unpack_transposed_rows(const WordLayout& layout, const std::byte* words,
                            const RowWindow& window) {
  std::array<std::array<std::uint32_t, kTileWords>, kGatheredRows> tile{};
  for_each_row_tile(window, [&](std::int64_t first, std::int64_t begin, std::int64_t end) {
    const std::int64_t word_count = words_for(layout, end - first);
    const std::int64_t first_word = first / R::kFields * R::kWords;
    for (std::int64_t word = 0; word < word_count; ++word) {
      const std::byte* const line = words + 4 * (first_word + word) * layout.rows;
      for (std::size_t i = 0; i < window.rows.size(); ++i) {
        tile[i][word] = load_word(line, window.rows[i].row);
      }
    }
    for (std::size_t i = 0; i < window.rows.size(); ++i) {
      unpack_row_tile<R>(reinterpret_cast<const std::byte*>(tile[i].data()), word_count,
                         begin - first,
                         {window.rows[i].fields + (begin - window.first_column),
                          static_cast<std::size_t>(end - begin)});
    }
  });
}

// A word holds one column of eight rows, which share the gathering if they come together.
void unpack_awq_rows(const WordLayout& layout, const std::byte* words, const RowWindow& window) {
  using R = Run<4, FieldOrder::kAwq>;
  constexpr std::int64_t kColumns = 64;  // Their cache lines stay in L1 for the rows that follow.
  const std::int64_t line_words = words_for(layout, layout.rows);
  for (std::int64_t first = 0; first < window.columns; first += kColumns) {
    const std::int64_t count = std::min(kColumns, window.columns - first);
    std::array<std::uint32_t, kColumns> gathered{};
    std::int64_t gathered_word = -1;
    for (const auto [row, fields] : window.rows) {
      if (row / R::kFields != gathered_word) {
        gathered_word = row / R::kFields;
        for (std::int64_t i = 0; i < count; ++i) {
          gathered[i] =
              load_word(words, (window.first_column + first + i) * line_words + gathered_word);
        }
      }
      const int shift = R::first_bit(static_cast<int>(row % R::kFields));
      for (std::int64_t i = 0; i < count; ++i) fields[first + i] = gathered[i] >> shift & 0xF;
    }
  }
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

void unpack_rows(const WordLayout& layout, std::span<const std::byte> words,
                 const RowWindow& window) {
  for (std::size_t first = 0; first < window.rows.size(); first += kGatheredRows) {
    RowWindow part = window;
    part.rows = window.rows.subspan(first, std::min(kGatheredRows, window.rows.size() - first));
    with_run(layout, [&]<typename R>(R) {
      if (layout.field_lines == Axis::kDownColumns) {
        unpack_awq_rows(layout, words.data(), part);
      } else if (layout.word_lines == Axis::kDownColumns) {
        unpack_transposed_rows<R>(layout, words.data(), part);
      } else {
        unpack_plain_rows<R>(layout, words.data(), part);
      }
    });
  }
}

void split_nibbles(const std::uint8_t* bytes, std::int64_t count, std::uint8_t* fields) {
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint8_t pair = bytes[i];
    fields[2 * i] = pair & 0xF;
    fields[2 * i + 1] = pair >> 4;
  }
}

}  // namespace needlefish::formats
