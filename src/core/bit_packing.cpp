#include "core/bit_packing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <string_view>

#include "core/checks.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

std::int64_t checked_rows(std::string_view operation, WeightElement element, std::int64_t columns,
                          std::int64_t codes, std::int64_t bytes) {
  check_dimension(operation, "the number of columns", columns);
  require(element != WeightElement::kFloat, operation, ": codes must be quantised, got floats");
  require(codes % columns == 0, operation, ": codes must be whole rows of ", columns, ", got ",
          codes, " elements");
  const std::int64_t rows = codes / columns;
  const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
  require(bytes == rows * row_bytes, operation, ": the bits of [", rows, ", ", columns,
          "] codes must be [", rows, ", ", row_bytes, "] bytes, got ", bytes);
  return rows;
}

static_assert(std::endian::native == std::endian::little);

// A run of 8 codes of b bits is b bytes. Runs are moved as 64-bit words.
constexpr std::size_t kRun = 8;

// The low `bits` of every field of `field_bits`.
constexpr std::uint64_t low_bits(int bits, int field_bits) {
  std::uint64_t mask = 0;
  for (int bit = 0; bit < 64; ++bit) mask |= std::uint64_t{bit % field_bits < bits} << bit;
  return mask;
}

// Closes the gaps between codes, by joining neighbouring fields in pairs, three times.
template <int kBits, int kFieldBits = 8>
std::uint64_t squeeze(std::uint64_t word) {
  if constexpr (kFieldBits == 64) {
    return word;
  } else {
    constexpr std::uint64_t kEven = low_bits(kBits, 2 * kFieldBits);
    return squeeze<2 * kBits, 2 * kFieldBits>((word & kEven) | ((word >> kFieldBits) & kEven)
                                                                   << kBits);
  }
}

template <int kBits, int kFieldBits = 8>
std::uint64_t spread(std::uint64_t word) {
  if constexpr (kFieldBits == 64) {
    return word;
  } else {
    constexpr std::uint64_t kEven = low_bits(kBits, 2 * kFieldBits);
    const std::uint64_t pairs = spread<2 * kBits, 2 * kFieldBits>(word);
    return (pairs & kEven) | ((pairs >> kBits) & kEven) << kFieldBits;
  }
}

// The last run may be short.
template <std::size_t kSourceBytes, std::size_t kTargetBytes,
          std::uint64_t (*kConvert)(std::uint64_t)>
void convert_runs(std::span<const std::uint8_t> source, std::span<std::uint8_t> target) {
  const auto convert = [&](std::size_t run, std::size_t source_bytes, std::size_t target_bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, source.data() + run * kSourceBytes, source_bytes);
    word = kConvert(word);
    std::memcpy(target.data() + run * kTargetBytes, &word, target_bytes);
  };
  const std::size_t runs = std::max(source.size(), target.size()) / kRun;
  for (std::size_t run = 0; run < runs; ++run) convert(run, kSourceBytes, kTargetBytes);
  convert(runs, source.size() - runs * kSourceBytes, target.size() - runs * kTargetBytes);
}

struct RowCodec {
  void (*pack)(std::span<const std::uint8_t> codes, std::span<std::uint8_t> bytes);
  void (*unpack)(std::span<const std::uint8_t> bytes, std::span<std::uint8_t> codes);
};

template <int kBits>
constexpr RowCodec kCodec{convert_runs<kRun, kBits, squeeze<kBits>>,
                          convert_runs<kBits, kRun, spread<kBits>>};

RowCodec codec_of(WeightElement element) {
  const int bits = code_bits(element);
  if (bits == 2) return kCodec<2>;
  if (bits == 3) return kCodec<3>;
  if (bits == 4) return kCodec<4>;
  if (bits == 5) return kCodec<5>;
  return bits == 6 ? kCodec<6> : kCodec<8>;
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
      codec_of(element).pack(row_codes, bits.subspan(row * row_bytes, row_bytes));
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
      codec_of(element).unpack(bits.subspan(row * row_bytes, row_bytes),
                               codes.subspan(row * columns, columns));
    }
  });
}

}  // namespace needlefish
