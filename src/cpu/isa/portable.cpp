#include "cpu/isa/portable.h"

#include "cpu/isa/float_kernels.h"
#include "cpu/isa/integer_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct Portable : PortableVectors<Local> {
  using Halves [[gnu::vector_size(16)]] = std::int16_t;
  using Integers [[gnu::vector_size(16)]] = std::int32_t;

  static Words add_short_products(Words sums, Words codes, Words inputs) {
    return as_words(as_halves(sums) + even_products(codes, inputs) + odd_products(codes, inputs));
  }
  static Words join_halves(Words sums) {
    const auto extend = [](Words words) { return __builtin_bit_cast(Integers, words) >> 16; };
    return __builtin_bit_cast(Words, extend(sums) + extend(sums << 16));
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

constexpr FloatKernels kPortableFloats = FloatKernelsOf<Portable>::table();
constexpr IntegerKernels kPortableIntegers =
    integer_kernels_of<Portable, ShortDot<Portable, 4>, WordDot<Portable, 3>>();

}  // namespace needlefish::cpu
