#include "cpu/isa/avx2.h"

#include "cpu/isa/float_kernels.h"
#include "cpu/isa/integer_kernels.h"
#include "cpu/row_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Avx2 : Avx2Vectors<Local> {
  static Words add_short_products(Words sums, Words codes, Words inputs) {
    return in_order(
        as_words(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(codes), raw(inputs)))));
  }
  static Words join_halves(Words sums) {
    return as_words(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1)));
  }
  // Two products of bytes would saturate a half, so even and odd bytes are widened first.
  static Words add_products(Words sums, Words codes, Words inputs) {
    const auto even = _mm256_srai_epi16(_mm256_slli_epi16(raw(inputs), 8), 8);
    const auto odd = _mm256_srai_epi16(raw(inputs), 8);
    return in_order(sums + as_words(_mm256_madd_epi16(raw(codes & 0x00FF00FFU), even)) +
                    as_words(_mm256_madd_epi16(_mm256_srli_epi16(raw(codes), 8), odd)));
  }
  // Stops the compiler from regrouping additions, which takes more registers than there are.
  static Words in_order(Words sums) {
    asm volatile("" : "+v"(sums));
    return sums;
  }
};

}  // namespace

constexpr FloatKernels kAvx2Floats = FloatKernelsOf<Avx2>::table(kAvx2Rows);
constexpr IntegerKernels kAvx2Integers{.nibbles = IntegerRuns<Avx2, 4, ShortDot<Avx2, 4>>::table(
                                           {.of_32 = &kShortRuns<Avx2, 4, ShortDot<Avx2, 5>, 32>}),
                                       .bytes = IntegerRuns<Avx2, 8, WordDot<Avx2, 4>>::table(),
                                       .six_bits = IntegerRuns<Avx2, 8, StepDot<Avx2, 4>>::table()};

}  // namespace needlefish::cpu
