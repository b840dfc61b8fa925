// y = activation(x Wᵀ + bias).
#pragma once

#include <cstdint>
#include <string_view>

#include "needlefish/context.h"
#include "needlefish/packed_weight.h"
#include "needlefish/tensor.h"

namespace needlefish {

enum class Activation : std::uint8_t { kNone, kRelu, kSilu, kGelu };  // GELU is the erf form.

// "none", "relu", "silu" or "gelu".
Activation parse_activation(std::string_view text);

inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;  // Of x.

// y overlaps no other operand.
struct LinearCall {
  MatrixView x;  // [M, K]
  PackedView weight;
  const void* bias = nullptr;  // [N] of x's type, contiguous; optional.
  Activation activation = Activation::kNone;
  void* y = nullptr;  // [M, N] of x's type, contiguous.
};

// On a GPU the work is queued on the context's stream, and may be captured in a graph.
void linear(const LinearCall& call, const Context& context);

}  // namespace needlefish
