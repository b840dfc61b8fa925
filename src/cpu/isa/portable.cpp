// Vectors of 128 bits, which the compiler maps to whatever every processor of its target has.
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/float_bits.h"
#include "cpu/isa/micro_kernels.h"

namespace needlefish::cpu {
namespace {

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;

  static constexpr int kCodeRows = 2;
  static constexpr int kFloatRows = 5;

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static Words load_uint8(const std::byte* source) { return widen<std::uint8_t>(source); }
  static Words load_uint16(const std::byte* source) { return widen<std::uint16_t>(source); }
  static Floats load_float16(const std::byte* source) {
    const auto lane = [=](int index) { return load_float(source, FloatType::kFloat16, index); };
    return Floats{lane(0), lane(1), lane(2), lane(3)};
  }

  template <typename Narrow>
  static Words widen(const std::byte* source) {
    Narrow lanes[4];
    std::memcpy(lanes, source, sizeof lanes);
    return Words{lanes[0], lanes[1], lanes[2], lanes[3]};
  }
};

}  // namespace

constexpr MicroKernels kPortableKernels = make_micro_kernels<Portable>();

}  // namespace needlefish::cpu
