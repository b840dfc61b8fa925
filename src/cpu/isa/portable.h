// Vectors of 128 bits, which the compiler maps to whatever every processor of its target has.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace needlefish::cpu {

// `Local` is a type with internal linkage, which it passes on to these functions.
template <typename Local>
struct PortableVectors {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;

  static constexpr int kCodeRows = 2;
  static constexpr int kFloatRows = 5;

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static Words load_uint8(const std::byte* source) { return widen<std::uint8_t>(source); }
  static Words load_uint16(const std::byte* source) { return widen<std::uint16_t>(source); }
  // Weights and scales are finite.
  static Floats load_float16(const std::byte* source) {
    return widen_float<5, 10>(load_uint16(source));
  }
  static Floats load_e4m3(const std::byte* source) { return widen_float<4, 3>(load_uint8(source)); }
  static Floats widen_e2m1(Words codes) { return widen_float<2, 1>(codes); }

#ifdef __aarch64__
  static Floats look_up(const float* values, Words codes) {
    const Words bytes = (codes & 0xFU) * 0x04040404U + 0x03020100U;
    const uint8x16x4_t table = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(values));
    return vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(bytes)));
  }
  static Words look_up_bytes(const std::byte* values, Words codes) {
    const uint8x16_t table = vld1q_u8(reinterpret_cast<const std::uint8_t*>(values));
    return vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(codes)));
  }
#else
  static Floats look_up(const float* values, Words codes) {
    codes &= 0xFU;
    return Floats{values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
  }
  static Words look_up_bytes(const std::byte* values, Words codes) {
    unsigned char bytes[sizeof codes];
    std::memcpy(bytes, &codes, sizeof bytes);
    for (unsigned char& byte : bytes) byte = static_cast<unsigned char>(values[byte]);
    return __builtin_bit_cast(Words, bytes);
  }
#endif

  // Reads every code as normal. For those that are not, 2 * normal - the least normal value is
  // right, and for those alone it is the smaller.
  template <int kExponentBits, int kFractionBits>
  static Floats widen_float(Words codes) {
    constexpr int kSignBit = kExponentBits + kFractionBits;
    constexpr std::uint32_t kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
    constexpr float kLeastNormal = __builtin_bit_cast(float, kRebias + (1 << 23));
    const Words fields = (codes & ((1U << kSignBit) - 1)) << (23 - kFractionBits);
    const auto normal = __builtin_bit_cast(Floats, fields + kRebias);
    const Floats subnormal = normal + normal - kLeastNormal;
    const auto magnitude = __builtin_bit_cast(Words, subnormal < normal ? subnormal : normal);
    return __builtin_bit_cast(Floats, magnitude | (codes >> kSignBit << 31));
  }

  template <typename Narrow>
  static Words widen(const std::byte* source) {
    Narrow lanes[4];
    std::memcpy(lanes, source, sizeof lanes);
    return Words{lanes[0], lanes[1], lanes[2], lanes[3]};
  }
};

}  // namespace needlefish::cpu
