// Quantised activations, which several layers may share:
//
//   x[m,k] = (value(codes[m,k]) - zero_points[m]) * scales[m, k / activation_group_size]
#pragma once

#include <cstdint>

#include "needlefish/context.h"
#include "needlefish/packed_weight.h"
#include "needlefish/tensor.h"

namespace needlefish {

// G, the number of scales in a row of x.
constexpr std::int64_t activation_groups(const WeightInfo& info) {
  const std::int64_t size = info.scheme.activation_group_size;
  return size == 0 ? 1 : (info.k + size - 1) / size;
}

// Contiguous, row-major arrays on the call's device.
struct ActivationView {
  const std::uint8_t* codes = nullptr;        // [M, K], at any address.
  const float* scales = nullptr;              // [M, G]
  const std::int32_t* zero_points = nullptr;  // [M], from -128 to 127, with -azp; otherwise null.
};

// The same arrays, to be filled.
struct ActivationBuffers {
  std::uint8_t* codes = nullptr;
  float* scales = nullptr;
  std::int32_t* zero_points = nullptr;
};

// Quantises x as linear(x, weight) would, in x's own order of columns, and to the same bits on
// every device. Values that share a scale with one that is not finite get a scale of NaN.
void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context);

}  // namespace needlefish
