// Arm's vectors of 128 bits, with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include <cstddef>
#include <cstdint>

#include "cpu/isa/portable.h"

namespace needlefish::cpu {

// Arm multiplies two signed bytes, so codes of 8 bits are moved down by this much.
inline constexpr int kNeonByteOffset = 128;

template <typename Local>
struct NeonVectors : PortableVectors<Local> {
  using Floats = typename PortableVectors<Local>::Floats;
  using Words = typename PortableVectors<Local>::Words;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static Floats load_float16(const std::byte* source) {
    return vcvt_f32_f16(
        vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const std::uint8_t*>(source))));
  }

  static Words add_products(Words sums, Words codes, Words inputs) {
    return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(codes),
                                           vreinterpretq_s8_u32(inputs)));
  }
};

}  // namespace needlefish::cpu
