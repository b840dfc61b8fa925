// The GPU's form of pattern_of_largest(). It prunes two quads of 16-bit floats at once, side by
// side in each register.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "layout/sparsity.h"

namespace needlefish::kernels {

// Each quad keeps its two values of largest magnitude.
class PrunedQuads {
 public:
  NEEDLEFISH_DEVICE explicit PrunedQuads(Words<16> vector) {
    u32 keys[kQuadInputs];
#pragma unroll
    for (int i = 0; i < kQuadInputs; ++i) {
      values_[i] = halves(vector.word[i / 2], vector.word[i / 2 + 2], i % 2);
      keys[i] = values_[i] & 0x7fff7fff;
    }
    const u32 odd_of_low = is_less(keys[0], keys[1]);
    const u32 odd_of_high = is_less(keys[2], keys[3]);
    both_low_ =
        is_less(select(odd_of_high, keys[3], keys[2]), select(odd_of_low, keys[0], keys[1]));
    both_high_ =
        is_less(select(odd_of_low, keys[1], keys[0]), select(odd_of_high, keys[2], keys[3]));
    first_is_odd_ = odd_of_low & ~both_low_ & ~both_high_;
    second_is_odd_ = odd_of_high | both_low_ | both_high_;
  }

  // The result is the four kept values, in order.
  NEEDLEFISH_DEVICE Words<8> kept() const {
    const u32 first = select(both_high_, values_[2], select(first_is_odd_, values_[1], values_[0]));
    const u32 second =
        select(both_low_, values_[1], select(second_is_odd_, values_[3], values_[2]));
    return {halves(first, second, 0), halves(first, second, 1)};
  }

  // The result is the metadata of both quads.
  NEEDLEFISH_DEVICE u8 metadata() const {
    constexpr u32 kBit = 0x00100001;
    const u32 bits = (first_is_odd_ & kBit) | (both_high_ & kBit << 1) |
                     (second_is_odd_ & kBit << 2) | (~both_low_ & kBit << 3);
    return bits | bits >> 16;
  }

  // The result is all eight values, with zeros for those that are dropped.
  NEEDLEFISH_DEVICE Words<16> in_place() const {
    const u32 v0 = values_[0] & ~(both_high_ | first_is_odd_);
    const u32 v1 = values_[1] & (both_low_ | first_is_odd_);
    const u32 v2 = values_[2] & (both_high_ | ~second_is_odd_);
    const u32 v3 = values_[3] & second_is_odd_ & ~both_low_;
    return {halves(v0, v1, 0), halves(v2, v3, 0), halves(v0, v1, 1), halves(v2, v3, 1)};
  }

 private:
  // The result joins the low halves of two words, or their high halves.
  NEEDLEFISH_DEVICE static u32 halves(u32 a, u32 b, int half) {
    return permute_bytes(a, b, half == 0 ? 0x5410 : 0x7632);
  }

  // The result is a mask for each half. Keys have 15 bits, so neither half borrows from the other.
  NEEDLEFISH_DEVICE static u32 is_less(u32 a, u32 b) {
    return permute_bytes(b - a + 0x7fff7fff, 0xbb99);
  }

  NEEDLEFISH_DEVICE static u32 select(u32 mask, u32 set, u32 clear) {
    return (mask & set) | (~mask & clear);
  }

  u32 values_[kQuadInputs];  // [position]
  u32 both_low_;             // Positions 0 and 1 are kept,
  u32 both_high_;            // or 2 and 3, or else one of each pair.
  u32 first_is_odd_;
  u32 second_is_odd_;
};

}  // namespace needlefish::kernels
