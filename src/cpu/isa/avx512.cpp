#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "cpu/isa/micro_kernels.h"

namespace needlefish::cpu {
namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = std::uint32_t;

  static constexpr int kCodeRows = 8;
  static constexpr int kFloatRows = 12;

  // GCC 12 warns, wrongly, of uninitialised values inside the unmasked conversions.
  static constexpr __mmask16 kAllLanes = 0xFFFF;

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Words load_uint8(const std::byte* source) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source));
    return __builtin_bit_cast(Words, _mm512_maskz_cvtepu8_epi32(kAllLanes, bytes));
  }
  static Words load_uint16(const std::byte* source) {
    return __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(kAllLanes, load_halves(source)));
  }
  static Floats load_float16(const std::byte* source) {
    return _mm512_maskz_cvtph_ps(kAllLanes, load_halves(source));
  }
  static __m256i load_halves(const std::byte* source) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(source));
  }
};

}  // namespace

constexpr MicroKernels kAvx512Kernels = make_micro_kernels<Avx512>();

}  // namespace needlefish::cpu
