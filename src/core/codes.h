// The range of a weight element's codes.
#pragma once

#include "needlefish/scheme.h"

namespace needlefish {

constexpr int code_bits(WeightElement element) {
  switch (element) {
    case WeightElement::kInt4:
      return 4;
  }
  __builtin_unreachable();
}

constexpr int largest_code(WeightElement element) { return (1 << code_bits(element)) - 1; }

// The zero point of a scheme that stores none.
constexpr int middle_code(WeightElement element) { return 1 << (code_bits(element) - 1); }

}  // namespace needlefish
