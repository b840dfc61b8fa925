#include "cpu/isa/avx512.h"

#include "cpu/isa/float_kernels.h"
#include "cpu/isa/integer_kernels.h"
#include "cpu/row_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Avx512 : Avx512Vectors<Local> {
  static Words add_short_products(Words sums, Words codes, Words inputs) {
    return in_order(
        as_words(_mm512_add_epi16(raw(sums), _mm512_maddubs_epi16(raw(codes), raw(inputs)))));
  }
  static Words join_halves(Words sums) {
    return as_words(_mm512_madd_epi16(raw(sums), _mm512_set1_epi16(1)));
  }
  // Two products of bytes would saturate a half, so even and odd bytes are widened first.
  static Words add_products(Words sums, Words codes, Words inputs) {
    const auto even = _mm512_srai_epi16(_mm512_slli_epi16(raw(inputs), 8), 8);
    const auto odd = _mm512_srai_epi16(raw(inputs), 8);
    return in_order(sums + as_words(_mm512_madd_epi16(raw(codes & 0x00FF00FFU), even)) +
                    as_words(_mm512_madd_epi16(_mm512_srli_epi16(raw(codes), 8), odd)));
  }
  // Stops the compiler from regrouping additions, which takes more registers than there are.
  static Words in_order(Words sums) {
    asm volatile("" : "+v"(sums));
    return sums;
  }
};

}  // namespace

constexpr FloatKernels kAvx512Floats = FloatKernelsOf<Avx512>::table(kAvx512Rows);
constexpr IntegerKernels kAvx512Integers =
    integer_kernels_of<Avx512, ShortDot<Avx512, 6>, WordDot<Avx512, 8>>();

}  // namespace needlefish::cpu
