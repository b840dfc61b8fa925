// Vectors of 512 bits.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace needlefish::cpu {

// `Local` is a type with internal linkage, which it passes on to these functions.
template <typename Local>
struct Avx512Vectors {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = std::uint32_t;

  static constexpr int kCodeRows = 8;
  static constexpr int kFloatRows = 12;
  static constexpr int kSumRegisters = 24;

  // GCC 12 warns, wrongly, of uninitialised values inside the unmasked conversions.
  static constexpr __mmask16 kAllLanes = 0xFFFF;

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Words load_uint8(const std::byte* source) {
    return __builtin_bit_cast(Words, _mm512_maskz_cvtepu8_epi32(kAllLanes, load_bytes(source)));
  }
  static Words load_uint16(const std::byte* source) {
    return __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(kAllLanes, load_halves(source)));
  }
  static Floats load_float16(const std::byte* source) {
    return _mm512_maskz_cvtph_ps(kAllLanes, load_halves(source));
  }
  // By way of float16, as for AVX2.
  static Floats load_e4m3(const std::byte* source) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(source)), 7);
    const __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted);
    return _mm512_maskz_cvtph_ps(kAllLanes, halves) * 0x1p8F;
  }
  static Floats look_up(const float* values, Words codes) {
    return _mm512_maskz_permutexvar_ps(kAllLanes, raw(codes), _mm512_loadu_ps(values));
  }
  static Words look_up_bytes(const std::byte* values, Words codes) {
    return as_words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, load_bytes(values)),
                                        raw(codes)));
  }
  static __m128i load_bytes(const std::byte* source) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source));
  }
  static __m256i load_halves(const std::byte* source) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(source));
  }
  static __m512i raw(Words words) { return __builtin_bit_cast(__m512i, words); }
  static Words as_words(__m512i bits) { return __builtin_bit_cast(Words, bits); }
};

}  // namespace needlefish::cpu
