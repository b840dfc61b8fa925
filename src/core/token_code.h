// A scheme's activations, in the terms that host and device share.
#pragma once

#include "layout/token_scale.h"
#include "needlefish/scheme.h"

namespace needlefish {

constexpr bool quantizes_activations(const Scheme& scheme) {
  return scheme.activation != ActivationElement::kFloat;
}

constexpr bool has_input_zero_point(const Scheme& scheme) {
  return scheme.static_activations && scheme.activation_zero_points;
}

constexpr layout::TokenCode token_code(ActivationElement element) {
  if (element == ActivationElement::kFloat) return layout::TokenCode::kNone;
  if (element == ActivationElement::kFp8) return layout::TokenCode::kFp8;
  return element == ActivationElement::kInt8 ? layout::TokenCode::kInt8 : layout::TokenCode::kInt4;
}

}  // namespace needlefish
