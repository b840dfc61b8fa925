// The epilogue turns a block's accumulators into y: scales, bias, activation, residual and
// rounding.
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

// Where a panel's results go, from `first_row` on.
OutputRows output_rows(const Gemm& call, std::int64_t panel, std::int64_t first_row);

// Writes one block of y, and overwrites `sums`. Those and `token_scales` start at `first_row`.
void finish_block(const Gemm& call, const Sections& sections, std::int64_t panel,
                  std::int64_t first_row, std::span<RowSums> sums, const float* token_scales);

}  // namespace needlefish::cpu
