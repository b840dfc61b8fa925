// Tokens to int8 as torch.ops.quantized_decomposed makes them, bit for bit. Its rules differ from
// layout/token_scale.h in the type of each step, and so in some codes.
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/tensor.h"

namespace needlefish::binding {

// A token that has no right codes gets a scale of NaN.
struct EdgeScale {
  double scale;
  std::int32_t zero_point;
};

// choose_qparams_per_token_asymmetric, then quantize_per_token. `values` were of `type`.
EdgeScale quantize_per_token(std::span<const float> values, FloatType type,
                             std::span<std::uint8_t> codes);

EdgeScale quantize_per_tensor(std::span<const float> values, EdgeScale given,
                              std::span<std::uint8_t> codes);

}  // namespace needlefish::binding
