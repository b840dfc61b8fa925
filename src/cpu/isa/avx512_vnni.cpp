#include "cpu/isa/avx512.h"

#include "cpu/isa/integer_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Avx512Vnni : Avx512Vectors<Local> {
  static Words add_products(Words sums, Words codes, Words inputs) {
    return as_words(_mm512_dpbusd_epi32(raw(sums), raw(codes), raw(inputs)));
  }
};

}  // namespace

// With half as many rows, the float totals of short runs stay in registers from one to the next.
constexpr IntegerKernels kAvx512VnniIntegers =
    integer_kernels_of<Avx512Vnni, WordDot<Avx512Vnni, 12>, WordDot<Avx512Vnni, 12>>(
        short_runs_of<Avx512Vnni, 4, WordDot<Avx512Vnni, 6>>(),
        short_runs_of<Avx512Vnni, 8, WordDot<Avx512Vnni, 6>>());

}  // namespace needlefish::cpu
