// A linear layer between the int8 quantisers of an exported program (PT2E), with their rounding.
// It runs on the CPU and knows nothing of PyTorch, so any runtime of such programs can call it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/gemm.h"
#include "edge/tokens.h"

namespace needlefish::edge {

// The scales and zero points that a program gives for x: one pair for all rows, or one for each.
struct GivenScales {
  std::span<const double> scales;
  std::span<const std::int64_t> zero_points;
};

void check_scales(const GivenScales& given, std::int64_t rows);
Scale scale_of_row(const GivenScales& given, std::int64_t row);

struct LinearCall {
  MatrixView x;                           // [M, K]. If there are `x_codes`, only its shape is read.
  const std::int8_t* x_codes = nullptr;   // A contiguous x that is already int8. It needs x_scales.
  std::optional<GivenScales> x_scales{};  // Without them, each row is quantised by its own range.
  PackedView weight;                      // Its scheme ends in -azp.
  FloatType type = FloatType::kFloat32;   // The type of the bias, and of a float y.
  Epilogue epilogue{};                    // With an output_scale, the results are rounded to int8.
  bool returns_codes = false;             // Whether y holds those int8 codes, or their values.
  void* y = nullptr;                      // [M, output_columns], contiguous.
};

void linear(const LinearCall& call, const Context& context);

}  // namespace needlefish::edge
