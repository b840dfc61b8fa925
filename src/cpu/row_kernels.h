// The passes over rows of x and of y that come before and after a product. They take a quarter of
// a narrow layer's time unless they use the widest vectors. Every set gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/panel.h"
#include "needlefish/linear.h"

namespace needlefish::cpu {

struct Extremes {
  float low;
  float high;
};

// A value's code is its product with `inverse`, rounded, plus the zero point, held within bounds.
struct IntegerCodes {
  float inverse;
  std::int32_t zero_point;
  float lowest;
  float highest;
};

struct RowKernels {
  // The least and greatest of the values and zero. If any value is NaN, so is one of the two.
  Extremes (*find_extremes)(const float* values, std::int64_t count);
  // No product of a value and the inverse may be NaN.
  void (*encode)(const float* values, std::int64_t count, IntegerCodes rule, std::uint8_t* codes);
  // Writes sums * token_scales + bias as floats. `sums` is [rows][kPanelChannels], and may be `to`.
  void (*scale)(const float* sums, std::int64_t rows, const float* token_scales, const float* bias,
                OutputRows to);
  // In place, on [rows][kPanelChannels]. Gated results fill the first half of each row.
  void (*activate)(float* values, std::int64_t rows, Activation activation);
};

extern const RowKernels kAvx512Rows;
extern const RowKernels kAvx2Rows;
extern const RowKernels kPortableRows;

// Those of the instruction set in use.
const RowKernels& row_kernels();

}  // namespace needlefish::cpu
