#include "cpu/isa/portable.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#include "cpu/isa/float_kernels.h"
#include "cpu/isa/integer_kernels.h"
#include "cpu/row_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Portable : PortableVectors<Local> {
  using Halves [[gnu::vector_size(16)]] = std::int16_t;

  static Words add_short_products(Words sums, Words codes, Words inputs) {
    return as_words(as_halves(sums) + even_products(codes, inputs) + odd_products(codes, inputs));
  }
  // Compilers do not find the one instruction that does this.
  static Words join_halves(Words sums) {
#if defined(__SSE2__)
    return __builtin_bit_cast(Words,
                              _mm_madd_epi16(__builtin_bit_cast(__m128i, sums), _mm_set1_epi16(1)));
#elif defined(__ARM_NEON)
    return vreinterpretq_u32_s32(vpaddlq_s16(vreinterpretq_s16_u32(sums)));
#else
    using Integers [[gnu::vector_size(16)]] = std::int32_t;
    const auto extend = [](Words words) { return __builtin_bit_cast(Integers, words) >> 16; };
    return __builtin_bit_cast(Words, extend(sums) + extend(sums << 16));
#endif
  }
  static Words add_products(Words sums, Words codes, Words inputs) {
    return sums + join_halves(as_words(even_products(codes, inputs))) +
           join_halves(as_words(odd_products(codes, inputs)));
  }

  // One product of an unsigned and a signed byte fits a half.
  static Halves even_products(Words codes, Words inputs) {
    return odd_products(codes << 8, inputs << 8);
  }
  static Halves odd_products(Words codes, Words inputs) {
    return as_halves(codes >> 8 & 0x00FF00FFU) * (as_halves(inputs) >> 8);
  }
  static Halves as_halves(Words words) { return __builtin_bit_cast(Halves, words); }
  static Words as_words(Halves halves) { return __builtin_bit_cast(Words, halves); }
};

}  // namespace

constexpr FloatKernels kPortableFloats = FloatKernelsOf<Portable>::table(kPortableRows);
constexpr IntegerKernels kPortableIntegers =
    integer_kernels_of<Portable, ShortDot<Portable, 4>, WordDot<Portable, 3>>();

}  // namespace needlefish::cpu
