#include "cpu/isa/integer_kernels.h"
#include "cpu/isa/neon.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Dotprod : NeonVectors<Local> {};

}  // namespace

constexpr IntegerKernels kDotprodIntegers =
    integer_kernels_of<Dotprod, WordDot<Dotprod, 5, 4>, WordDot<Dotprod, 6, 4, kNeonByteOffset>>();

}  // namespace needlefish::cpu
