// y = activation(norm(x) Wᵀ + bias) + residual.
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
  kGelu,   // The erf form.
  kRelu2,  // The square of kRelu.
  // The rest are gated: y[j] = f(gate) * up, of channels 2j and 2j + 1.
  kSwiglu,
  kGeglu,
  kGegluTanh,
  // With the gate held below 7 and up within ±7: gate * sigmoid(1.702 gate) * (up + 1).
  kSwigluClamped,
  // kSwiglu, with the gate held below 10 and up within ±10.
  kSwigluLimit10,
};

// "none", "relu", "silu", "gelu", "relu2", "swiglu", "geglu", "geglu_tanh", "swiglu_clamped" or
// "swiglu_limit10".
Activation parse_activation(std::string_view text);

constexpr bool is_gated(Activation activation) { return activation >= Activation::kSwiglu; }

// The columns of y, for a weight of `n` rows.
constexpr std::int64_t output_columns(std::int64_t n, Activation activation) {
  return is_gated(activation) ? n / 2 : n;
}

// The most rows of x. A GPU takes at most 2^30.
inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

// Makes y int8: round(value * (1 / scale)) + zero_point, held to -128..127, after the activation.
struct OutputScale {
  float scale = 1;  // Finite, and at least 2^-126.
  std::int32_t zero_point = 0;
};

// Replaces each row of x by x / sqrt(mean(x²) + epsilon) * weight, which is worked out in float32
// and rounded once to x's type. K, with any padding of groups, is at most kMaxQuantizedInputs.
struct RmsNorm {
  const void* weight = nullptr;  // [K] of x's type, contiguous.
  float epsilon = 0;             // Finite, and not negative.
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
  // Lets a GPU give up precision for speed with 8-bit activations. FP8 accumulators may stay in the
  // tensor cores, and the group scales of any int4 weight may be folded.
  bool fast_accum = false;
  // Only the CPU takes an output scale. int8 has no NaN, so a result that is NaN throws.
  std::optional<OutputScale> output_scale{};
  std::optional<RmsNorm> norm{};   // It cannot be combined with quantized_x.
  const void* residual = nullptr;  // [M, output_columns] of x's type, contiguous; optional.
};

// Channel scales, token scales, bias, activation and residual are applied in float32, in that
// order, and the result is rounded once to x's type. A GPU refuses w16a16: use cuBLAS for it. On a
// GPU the work is queued on the context's stream, and may be captured in a graph.
void linear(const LinearCall& call, const Context& context);

}  // namespace needlefish
