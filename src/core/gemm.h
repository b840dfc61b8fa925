// A call as the binding, the shared checks and the back ends pass it on:
//
//   y = epilogue(prologue(x) Wᵀ)
//
// A new option is a field of Prologue or Epilogue, and travels with it. Code that must handle every
// option unpacks these structs with a structured binding, so it stops compiling when one grows.
#pragma once

#include <cstdint>
#include <optional>

#include "needlefish/experts.h"
#include "needlefish/linear.h"

namespace needlefish {

// What happens to x before the product. LinearCall describes the fields, here and below.
struct Prologue {
  ActivationView quantized_x{};
  std::optional<RmsNorm> norm{};

  [[nodiscard]] bool has_codes() const { return quantized_x.codes != nullptr; }
};

// What turns the accumulators into y.
struct Epilogue {
  const void* bias = nullptr;  // [N], or [E, N] for experts.
  Activation activation = Activation::kNone;
  std::optional<OutputScale> output_scale{};
  const void* residual = nullptr;
};

struct GemmOptions {
  Prologue prologue{};
  Epilogue epilogue{};
  bool fast_accum = false;
};

struct Gemm {
  MatrixView x;
  PackedView weight;
  void* y = nullptr;
  GemmOptions options{};
};

struct GroupedGemm {
  MatrixView x;
  ExpertsView experts;
  const std::int32_t* offsets = nullptr;
  void* y = nullptr;
  GemmOptions options{};
};

inline Gemm gemm_of(const LinearCall& call) {
  const auto& [x, weight, bias, activation, y, quantized_x, fast_accum, output_scale, norm,
               residual] = call;
  return {
      x, weight, y, {{quantized_x, norm}, {bias, activation, output_scale, residual}, fast_accum}};
}

inline GroupedGemm gemm_of(const GroupedCall& call) {
  const auto& [x, experts, offsets, bias, activation, y, fast_accum, quantized_x] = call;
  return {x, experts, offsets, y, {{quantized_x}, {bias, activation}, fast_accum}};
}

// The columns of y.
constexpr std::int64_t output_columns(const PackedLayout& layout, const GemmOptions& options) {
  return output_columns(layout.info.n, options.epilogue.activation);
}

}  // namespace needlefish
