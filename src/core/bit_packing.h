// Codes or zero points without their spare bits, for storage that any device can read.
// Each row starts on a byte, fills bytes from the lowest bit up, and ends in zero bits.
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/context.h"
#include "needlefish/scheme.h"

namespace needlefish {

std::int64_t bit_packed_row_bytes(WeightElement element, std::int64_t columns);

// `codes` is [rows, columns], and `bits` is [rows, bit_packed_row_bytes(element, columns)].
void pack_bits(WeightElement element, std::int64_t columns, std::span<const std::uint8_t> codes,
               std::span<std::uint8_t> bits, const ParallelFor& parallel_for = {});
void unpack_bits(WeightElement element, std::int64_t columns, std::span<const std::uint8_t> bits,
                 std::span<std::uint8_t> codes, const ParallelFor& parallel_for = {});

}  // namespace needlefish
