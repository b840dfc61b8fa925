// How a token's scale follows from its values. Host and device share it, and so make the same
// codes:
//
//   code = round(x * (1 / scale)) + zero point, held to the codes' range
//
// Every step is fp32, and rounds to nearest, ties to even.
#pragma once

#include "layout/base.h"

namespace needlefish::layout {

// Codes take a byte each: two's complement, or the bits of an E4M3.
enum class TokenCode : u8 { kNone, kInt4, kInt8, kFp8 };

constexpr float highest_code(TokenCode code) {
  if (code == TokenCode::kFp8) return 448;
  return code == TokenCode::kInt8 ? 127 : 7;
}

constexpr float lowest_code(TokenCode code) {
  return code == TokenCode::kFp8 ? -448 : -highest_code(code) - 1;
}

// The least normal float. Its inverse is finite, so a token of zeros gets codes of zero.
inline constexpr float kLeastTokenScale = 0x1p-126F;

struct TokenScale {
  float scale;
  int zero_point;
};

// `low` and `high` are the extremes of the values and zero. They are finite: values among which one
// is not get a scale of NaN, and codes and a zero point of zero, even where scales are static.
constexpr TokenScale symmetric_scale(TokenCode code, float low, float high) {
  return {larger(larger(-low, high) / highest_code(code), kLeastTokenScale), 0};
}

constexpr TokenScale asymmetric_scale(TokenCode code, float low, float high) {
  // In halves, which cannot overflow.
  const float steps = highest_code(code) - lowest_code(code);
  const float scale = larger((high / 2 - low / 2) / (steps / 2), kLeastTokenScale);
  const float below_zero = smaller(-low / scale + kRounder - kRounder, steps);
  return {scale, static_cast<int>(lowest_code(code) + below_zero)};
}

}  // namespace needlefish::layout
