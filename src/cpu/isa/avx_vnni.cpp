#include "cpu/isa/avx2.h"

#include "cpu/isa/integer_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct AvxVnni : Avx2Vectors<Local> {
  static Words add_products(Words sums, Words codes, Words inputs) {
    return as_words(_mm256_dpbusd_avx_epi32(raw(sums), raw(codes), raw(inputs)));
  }
};

}  // namespace

constexpr IntegerKernels kAvxVnniIntegers =
    integer_kernels_of<AvxVnni, WordDot<AvxVnni, 5>, WordDot<AvxVnni, 6>>();

}  // namespace needlefish::cpu
