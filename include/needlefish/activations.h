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
  // If this is not zero, the scales are transposed: [G, scale_pitch], with a token in each of the
  // first M columns. A GPU reads them in place if it is M rounded up to 4, and they are aligned to
  // 16 bytes. Otherwise, with -ag128, it first copies x.
  std::int64_t scale_pitch = 0;
};

// The same arrays, to be filled.
struct ActivationBuffers {
  std::uint8_t* codes = nullptr;
  float* scales = nullptr;
  std::int32_t* zero_points = nullptr;
  std::int64_t scale_pitch = 0;
};

// Where a token's scale for a group is, among `groups` for each token.
constexpr std::int64_t scale_index(std::int64_t token, std::int64_t group, std::int64_t groups,
                                   std::int64_t scale_pitch) {
  return scale_pitch == 0 ? token * groups + group : group * scale_pitch + token;
}

// Quantises x as linear(x, weight) would, in x's own order of columns, and to the same bits on
// every device. Values that share a scale with one that is not finite get a scale of NaN.
void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context);

}  // namespace needlefish
