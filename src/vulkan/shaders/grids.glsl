// Chooses a row's int8 scale and zero point as the CPU does: by layout/token_scale.h, or by
// PyTorch's rule in edge/tokens.h. A scale that was off by one bit would change some codes.

const uint kLeastNormalBits = 0x00800000u;

// Vulkan lets a quotient be 2.5 units off in the last place, so this is long division, rounded to
// nearest. The divisor is positive and normal. Subnormal numbers count as zero.
float divide(float dividend, float divisor) {
  const uint top = floatBitsToUint(dividend) & ~kSignBit;
  const uint bottom = floatBitsToUint(divisor);
  const uint denominator = bottom % kLeastNormalBits + kLeastNormalBits;
  uint remainder = top % kLeastNormalBits + kLeastNormalBits;
  int exponent = int(top >> 23) - int(bottom >> 23) + 127;
  if (remainder < denominator) {
    remainder *= 2;
    --exponent;
  }
  if (top < kLeastNormalBits || exponent < 1) return 0;
  uint quotient = 1;
  remainder -= denominator;
  [[unroll]] for (uint i = 0; i < 3; ++i) {
    quotient = (quotient << 8) + (remainder << 8) / denominator;
    remainder = (remainder << 8) % denominator;
  }
  // It has one bit more than a float. No quotient of two floats lies just between two others.
  const uint magnitude = (uint(min(exponent, 255) - 1) << 23) + (quotient + 1) / 2;
  return uintBitsToFloat((floatBitsToUint(dividend) & kSignBit) | min(magnitude, kInfinityBits));
}

Grid grid_of(float scale, int zero_point) { return Grid(scale, divide(1, scale), zero_point); }

// A row that cannot be quantised gets this, and so its row of y is NaN.
Grid nan_grid() { return Grid(uintBitsToFloat(kNanBits), 0, 0); }

// `low` and `high` are the finite extremes of the row and zero, here and below.
Grid symmetric_grid(float low, float high) {
  return grid_of(max(divide(max(-low, high), 127), uintBitsToFloat(kLeastNormalBits)), 0);
}

Grid asymmetric_grid(float low, float high) {
  precise const float half_range = 0.5 * high - 0.5 * low;
  const float scale = max(divide(half_range, 127.5), uintBitsToFloat(kLeastNormalBits));
  return grid_of(scale, int(min(round_even(divide(-low, scale)), 255.0)) - 128);
}

// PyTorch rounds each step to x's type.
Grid pt2e_grid(float low, float high, uint type) {
  const float range = round_to(type, high - low);
  if (floatBitsToUint(abs(range)) >= kInfinityBits) return nan_grid();
  const float scale = max(round_to(type, divide(range, 255)), 1.0 / float(1 << 23));
  const float lowest = round_to(type, divide(low, scale));
  const float highest = round_to(type, divide(high, scale));
  precise const float lean = round_to(type, lowest - 128) + round_to(type, highest + 127);
  const float zero_point = round_to(type, lean > 0 ? -128 - lowest : 127 - highest);
  return grid_of(scale, int(round_even(clamp(zero_point, -128.0, 127.0))));
}

// PyTorch works out value / scale + zero point in float64, which few devices have. This rounds the
// exact result, so the two can differ only where that is exactly between two codes.
float pt2e_code(float value, Grid grid) {
  const float below = floor(value * grid.inverse);
  // Each half of the scale has 12 bits, so its product with `middle` is exact.
  const float high = uintBitsToFloat(floatBitsToUint(grid.scale) & 0xFFFFF000u);
  precise const float middle = below + 0.5;
  precise const float excess = (value - middle * high) - middle * (grid.scale - high);
  const int code = int(below) + grid.zero_point;
  return float(clamp(excess > 0 || (excess == 0 && (code & 1) == 1) ? code + 1 : code, -128, 127));
}
