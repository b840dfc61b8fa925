// 2:4 sparsity. A quad is four inputs from a multiple of four, of which two are kept. Its pattern
// is the nibble that the tensor cores take: the lower position, and four times the higher.
#pragma once

#include "layout/base.h"

namespace needlefish::layout {

inline constexpr int kQuadInputs = 4;

constexpr int quad_pattern(int first, int second) { return first | second << 2; }

// Of the kept input 0 or 1.
constexpr int kept_position(int pattern, int i) { return pattern >> 2 * i & 3; }

// Keeps the positions that are set in `mask`, which are two at most, and the lowest of the others.
constexpr int pattern_holding(int mask) {
  if (mask < 4) return quad_pattern(0, 1);
  const int second = mask >= 8 ? 3 : 2;
  return quad_pattern((mask ^ 1 << second) / 2, second);
}

// Keeps the two largest keys. Ties go to the lower position of a pair, and then to one of each
// pair.
template <class Key>
constexpr int pattern_of_largest(Key k0, Key k1, Key k2, Key k3) {
  if (larger(k2, k3) < smaller(k0, k1)) return quad_pattern(0, 1);
  if (larger(k0, k1) < smaller(k2, k3)) return quad_pattern(2, 3);
  return quad_pattern(k0 < k1 ? 1 : 0, k2 < k3 ? 3 : 2);
}

}  // namespace needlefish::layout
