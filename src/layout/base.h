// The little that host and device code need in place of standard headers, which NVRTC lacks.
#pragma once

namespace needlefish::layout {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum class Element : u8 {
  kNone,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat8E4M3,
  kFloat8E8M0,
  kUInt8,
  kInt8
};

constexpr int bytes_of(Element element) {
  if (element == Element::kNone) return 0;
  if (element == Element::kFloat32) return 4;
  return element == Element::kFloat16 || element == Element::kBFloat16 ? 2 : 1;
}

// A float of less than 2^22, added to this, is rounded to an integer that the sum's low bits hold
// in two's complement. On a GPU, a conversion would run at an eighth of the rate.
inline constexpr float kRounder = 0x1.8p23F;

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

}  // namespace needlefish::layout
