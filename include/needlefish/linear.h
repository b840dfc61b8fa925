// y = activation(x Wᵀ + bias).
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "needlefish/activations.h"
#include "needlefish/context.h"
#include "needlefish/packed_weight.h"
#include "needlefish/tensor.h"

namespace needlefish {

enum class Activation : std::uint8_t { kNone, kRelu, kSilu, kGelu };  // GELU is the erf form.

// "none", "relu", "silu" or "gelu".
Activation parse_activation(std::string_view text);

inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;  // Of x.

// Makes y int8: round(value * (1 / scale)) + zero_point, held to -128..127, after the activation.
struct OutputScale {
  float scale = 1;  // Finite, and at least 2^-126.
  std::int32_t zero_point = 0;
};

// y overlaps no other operand.
struct LinearCall {
  MatrixView x;  // [M, K]
  PackedView weight;
  const void* bias = nullptr;  // [N] of x's type, contiguous; optional.
  Activation activation = Activation::kNone;
  void* y = nullptr;  // [M, N] of x's type or of int8, contiguous.
  // If it has codes, it stands in for x, which then gives only M, K and the type of y and the bias.
  // Its scales and zero points are used even where the scheme has static ones.
  ActivationView quantized_x{};
  // With FP8 activations, lets a GPU's tensor cores keep whole sums in their own, lower precision.
  bool fast_accum = false;
  // CPU only. int8 has no NaN, so a result that is one throws.
  std::optional<OutputScale> output_scale{};
};

// On a GPU the work is queued on the context's stream, and may be captured in a graph.
void linear(const LinearCall& call, const Context& context);

}  // namespace needlefish
