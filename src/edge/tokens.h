// Quantises rows of x to int8 as torch.ops.quantized_decomposed does, bit for bit. Its rules differ
// from layout/token_scale.h in the type of each step, and so in some codes.
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/tensor.h"

namespace needlefish::edge {

// A row that cannot be quantised, because it is not finite, gets a scale of NaN.
struct Scale {
  double scale;
  std::int32_t zero_point;
};

// Follows choose_qparams_per_token_asymmetric and then quantize_per_token, for an x of `type`.
Scale quantize_per_token(std::span<const float> values, FloatType type,
                         std::span<std::uint8_t> codes);

Scale quantize_per_tensor(std::span<const float> values, Scale given,
                          std::span<std::uint8_t> codes);

}  // namespace needlefish::edge
