// Division by a number that only the host knows in advance. A GPU has no instruction for it, and
// the two dozen that stand in depend on each other.
#pragma once

#include "layout/base.h"

namespace needlefish::layout {

// The quotient of any value below 2^31 is the top of its product with a rounded-up reciprocal.
struct Divisor {
  u32 reciprocal;
  u32 shift;

  friend constexpr u32 operator/(u32 value, Divisor divisor) {
    return static_cast<u32>(u64{value} * divisor.reciprocal >> divisor.shift);
  }
};

constexpr Divisor divisor_of(int value) {
  u32 shift = 31;
  while (i64{1} << (shift - 31) < value) ++shift;
  return {static_cast<u32>((u64{1} << shift) / value + 1), shift};
}

}  // namespace needlefish::layout
