// How a layer's weights and activations are stored.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "needlefish/elements.h"

namespace needlefish {

// Only integers have zero points. If none is stored, it is the middle code, 2^(bits - 1).
// A minimum takes a zero point's place, but is added after scaling: code * scale + minimum.
enum class ZeroPoints : std::uint8_t { kNone, kInteger, kFloat, kMinimum };

// Which operand has two zeros, at least, in every four columns.
enum class Sparsity : std::uint8_t { kNone, kWeights, kActivations };

// A scheme is written "w16a16", "nvfp4", "mxfp4", "nf4" or, as in "w4a16-g128" and "w8a8-as",
//
//   w<2|3|4|5|6|8|fp8|nf4|iq4|bfp4>a<16|4|8|fp8>[-g<size>|-t|-b<rows>x<columns>][-zp|-fzp|-min]
//   [-k4|-k8][-as|-ag128][-azp][-2of4|-a2of4][-relu2]
struct Scheme {
  WeightElement weight = WeightElement::kInt4;
  ActivationElement activation = ActivationElement::kFloat;
  std::int32_t group_size = 0;  // The columns of a group or block; 0 for all of a row.
  ZeroPoints zero_points = ZeroPoints::kNone;
  // These two tell quantisers and file formats which rows share scales. A weight still holds every
  // row's own, and is used as stored even if they differ, as they may after slicing or fusing.
  bool per_tensor = false;      // -t, which has no group size.
  std::int32_t block_rows = 0;  // -b; 0 without it.
  // Without these three, quantised activations get one symmetric scale a token, on each call.
  bool static_activations = false;         // -as: the weight holds one scale for every token.
  bool activation_zero_points = false;     // -azp, for integer activations.
  std::int32_t activation_group_size = 0;  // -ag: 128, in wfp8afp8 alone; 0 without it.
  // -a2of4, which prunes x by magnitude on each call, and -relu2 are for wfp8afp8 without groups.
  Sparsity sparsity = Sparsity::kNone;
  bool squared_relu = false;  // -relu2: the layer takes relu(x)², rounded to x's type, for x.
  // -k4 and -k8 give groups of 16 or 32 two levels of scales, as GGUF's K-quants have. In each 256
  // columns, a row's float32 scales are multiples of one float16, and its minimums of another. The
  // multipliers are from 0 to 15 with -k4, which needs -min, and from -128 to 127 with -k8.
  std::int32_t multiplier_bits = 0;

  static Scheme parse(std::string_view text);

  friend bool operator==(const Scheme&, const Scheme&) = default;
};

// The only schemes with FP4 weights.
inline constexpr Scheme kNvfp4{.weight = WeightElement::kFp4, .group_size = 16};
inline constexpr Scheme kMxfp4{.weight = WeightElement::kFp4, .group_size = 32};
// Other schemes with NF4 weights are spelt out, as in wnf4a16-g128.
inline constexpr Scheme kNf4{.weight = WeightElement::kNf4, .group_size = 64};
// The only scheme with float weights.
inline constexpr Scheme kUnquantized{.weight = WeightElement::kFloat};

std::string to_string(const Scheme& scheme);

}  // namespace needlefish
