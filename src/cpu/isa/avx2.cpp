#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "cpu/isa/micro_kernels.h"

namespace needlefish::cpu {
namespace {

struct Avx2 {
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
  static __m128i load_halves(const std::byte* source) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source));
  }
};

}  // namespace

constexpr MicroKernels kAvx2Kernels = make_micro_kernels<Avx2>();

}  // namespace needlefish::cpu
