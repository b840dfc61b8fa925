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

enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kSilu,
  kGelu,  // The erf form.
  // The rest are gated: y[j] = f(gate) * up, of channels 2j and 2j + 1.
  kSwiglu,
  kGeglu,
  kGegluTanh,
  // With the gate held below 7 and up within ±7: gate * sigmoid(1.702 gate) * (up + 1).
  kSwigluClamped,
};

// "none", "relu", "silu", "gelu", "swiglu", "geglu", "geglu_tanh" or "swiglu_clamped".
Activation parse_activation(std::string_view text);

constexpr bool is_gated(Activation activation) { return activation >= Activation::kSwiglu; }

// Of y, for a weight of `n` rows.
constexpr std::int64_t output_columns(std::int64_t n, Activation activation) {
  return is_gated(activation) ? n / 2 : n;
}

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
  void* y = nullptr;  // [M, output_columns] of x's type or of int8, contiguous.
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
