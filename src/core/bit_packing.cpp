#include "needlefish/bit_packing.h"

#include <iterator>
#include <string_view>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

std::int64_t checked_rows(std::string_view operation, WeightElement element, std::int64_t columns,
                          std::int64_t codes, std::int64_t bytes) {
  check_dimension(operation, "the number of columns", columns);
  require(codes % columns == 0, operation, ": codes must be whole rows of ", columns, ", got ",
          codes, " elements");
  const std::int64_t rows = codes / columns;
  const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
  require(bytes == rows * row_bytes, operation, ": the bits of [", rows, ", ", columns,
          "] codes must be [", rows, ", ", row_bytes, "] bytes, got ", bytes);
  return rows;
}

void pack_nibbles(std::span<const std::uint8_t> codes, std::span<std::uint8_t> bytes) {
  for (std::size_t i = 0; i < codes.size() / 2; ++i) {
    bytes[i] = static_cast<std::uint8_t>(codes[2 * i] | (codes[2 * i + 1] << 4));
  }
  if (codes.size() % 2 != 0) bytes.back() = codes.back();
}

void unpack_nibbles(std::span<const std::uint8_t> bytes, std::span<std::uint8_t> codes) {
  for (std::size_t i = 0; i < codes.size() / 2; ++i) {
    const std::uint8_t pair = bytes[i];
    codes[2 * i] = pair & 0xF;
    codes[2 * i + 1] = pair >> 4;
  }
  if (codes.size() % 2 != 0) codes.back() = bytes.back() & 0xF;
}

}  // namespace

std::int64_t bit_packed_row_bytes(WeightElement element, std::int64_t columns) {
  check_dimension("bit_packed_row_bytes", "the number of columns", columns);
  return divide_up(columns * code_bits(element), 8);
}

void pack_bits(WeightElement element, std::int64_t columns, std::span<const std::uint8_t> codes,
               std::span<std::uint8_t> bits, const ParallelFor& parallel_for) {
  const std::int64_t rows =
      checked_rows("pack_bits", element, columns, std::ssize(codes), std::ssize(bits));
  const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
  run_parallel(parallel_for, rows, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const auto row_codes = codes.subspan(row * columns, columns);
      check_codes("pack_bits", "codes", element, row, row_codes);
      pack_nibbles(row_codes, bits.subspan(row * row_bytes, row_bytes));
    }
  });
}

void unpack_bits(WeightElement element, std::int64_t columns, std::span<const std::uint8_t> bits,
                 std::span<std::uint8_t> codes, const ParallelFor& parallel_for) {
  const std::int64_t rows =
      checked_rows("unpack_bits", element, columns, std::ssize(codes), std::ssize(bits));
  const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
  run_parallel(parallel_for, rows, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      unpack_nibbles(bits.subspan(row * row_bytes, row_bytes),
                     codes.subspan(row * columns, columns));
    }
  });
}

}  // namespace needlefish
