// A matrix of small unsigned fields, packed along one of its axes into int32 words.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "needlefish/context.h"
#include "needlefish/formats.h"

namespace needlefish::formats {

enum class FieldOrder : std::uint8_t {
  kStream,    // Field i takes bits b*i to b*i + b - 1 of a little-endian stream.
  kTenAWord,  // 3 bits, and the top two of each word are spare.
  kAwq,       // 4 bits, and a word holds fields 0, 2, 4, 6, 1, 3, 5, 7.
};

enum class Axis : std::uint8_t { kAlongRows, kDownColumns };

// A line is a row or a column of the fields, which fills whole words. Spare bits are zero.
struct WordLayout {
  std::int64_t rows = 0;  // Of the fields.
  std::int64_t columns = 0;
  int bits = 0;
  Axis field_lines = Axis::kAlongRows;  // How lines run in the fields,
  Axis word_lines = Axis::kAlongRows;   // and in the words.
  FieldOrder order = FieldOrder::kStream;
  std::uint32_t word_offset = 0;  // Each word is stored less this, modulo 2^32.
};

StoredShape word_shape(const WordLayout& layout);

// `fields` is row-major, one byte each. `words` has word_shape(layout), and any alignment.
void unpack_words(const WordLayout& layout, std::span<const std::byte> words,
                  std::span<std::uint8_t> fields, const ParallelFor& parallel_for);
void pack_words(const WordLayout& layout, std::span<const std::uint8_t> fields,
                std::span<std::byte> words, const ParallelFor& parallel_for);

// A row of the fields, and where it is wanted.
struct RowTarget {
  std::int64_t row;
  std::uint8_t* fields;
};

// The same columns of some rows.
struct RowWindow {
  std::span<const RowTarget> rows;
  std::int64_t first_column;
  std::int64_t columns;
};

// Unpacks only the window, on this thread. The layout is one that holds codes: its words have no
// offset, and lines that run down the columns are AWQ's.
void unpack_rows(const WordLayout& layout, std::span<const std::byte> words,
                 const RowWindow& window);

// Makes two fields of each byte, the low half first.
void split_nibbles(const std::uint8_t* bytes, std::int64_t count, std::uint8_t* fields);

}  // namespace needlefish::formats
