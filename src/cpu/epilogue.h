// From a block's sums to y: scales, bias, activation and rounding.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cpu/product.h"

namespace needlefish::cpu {

// A vector that straddles two cache lines is slow to store.
struct alignas(kCacheLine) RowSums {
  std::array<float, kPanelChannels> values;
};

// `sums` and `token_scales` are of the rows from `first_row` on. Overwrites the sums.
void finish_block(const LinearCall& call, const Sections& sections, std::int64_t panel,
                  std::int64_t first_row, std::span<RowSums> sums, const float* token_scales);

}  // namespace needlefish::cpu
