// Vectors of 256 bits.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace needlefish::cpu {

// `Local` is a type with internal linkage, which it passes on to these functions.
template <typename Local>
struct Avx2Vectors {
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = std::uint32_t;

  static constexpr int kCodeRows = 2;
  static constexpr int kFloatRows = 6;

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Words load_uint8(const std::byte* source) {
    return __builtin_bit_cast(Words, _mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  }
  static Words load_uint16(const std::byte* source) {
    return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(load_halves(source)));
  }
  static Floats load_float16(const std::byte* source) {
    return _mm256_cvtph_ps(load_halves(source));
  }
  // By way of float16, whose subnormals the conversion takes at full speed. Extending the sign
  // leaves a copy of it in the exponent's top bit, which the mask clears.
  static Floats load_e4m3(const std::byte* source) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted)) * 0x1p8F;
  }
  // A permutation reads three bits, so the fourth chooses between two of them.
  static Floats look_up(const float* values, Words codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(values), raw(codes)),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(values + 8), raw(codes)),
                            __builtin_bit_cast(Floats, codes << 28));
  }
  static Words look_up_bytes(const std::byte* values, Words codes) {
    return as_words(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(values)), raw(codes)));
  }
  // FP4 needs only one. Each entry already holds the three bits, moved up as the sign is,
  // so that one exclusive-or sets the sign and clears them.
  static Floats widen_e2m1(Words codes) {
    const Words entries = __builtin_bit_cast(Words, Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6}) ^
                          (Words{0, 1, 2, 3, 4, 5, 6, 7} << 28);
    const __m256i found = _mm256_permutevar8x32_epi32(__builtin_bit_cast(__m256i, entries),
                                                      __builtin_bit_cast(__m256i, codes));
    return __builtin_bit_cast(Floats, __builtin_bit_cast(Words, found) ^ (codes << 28));
  }
  static __m128i load_halves(const std::byte* source) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source));
  }
  static __m256i raw(Words words) { return __builtin_bit_cast(__m256i, words); }
  static Words as_words(__m256i bits) { return __builtin_bit_cast(Words, bits); }
};

}  // namespace needlefish::cpu
