#include "core/float_bits.h"

#include <algorithm>
#include <iterator>
#include <type_traits>

namespace needlefish {
namespace {

// Calls `loop` with the type as a constant, which takes the choice out of its body.
template <typename Loop>
void with_constant_type(FloatType type, const Loop& loop) {
  switch (type) {
    case FloatType::kFloat32:
      return loop(std::integral_constant<FloatType, FloatType::kFloat32>{});
    case FloatType::kFloat16:
      return loop(std::integral_constant<FloatType, FloatType::kFloat16>{});
    case FloatType::kBFloat16:
      return loop(std::integral_constant<FloatType, FloatType::kBFloat16>{});
  }
}

}  // namespace

void load_floats(const void* data, FloatType type, std::int64_t first, std::int64_t stride,
                 std::span<float> values) {
  with_constant_type(type, [=](auto constant) {
    const std::int64_t count = std::ssize(values);
    if (stride == 1) {
      for (std::int64_t i = 0; i < count; ++i) values[i] = load_float(data, constant, first + i);
    } else {
      for (std::int64_t i = 0; i < count; ++i) {
        values[i] = load_float(data, constant, first + i * stride);
      }
    }
  });
}

void store_floats(void* data, FloatType type, std::int64_t first, std::span<const float> values) {
  with_constant_type(type, [=](auto constant) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      store_float(data, constant, first + i, values[i]);
    }
  });
}

float least_bfloat16(const void* data, std::int64_t count) {
  // Of each magnitude less one, which takes zero to the top. Signed, because SSE2 has that minimum.
  std::int16_t least = 0x7F7F;
  for (std::int64_t i = 0; i < count; ++i) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(data) + i * sizeof bits, sizeof bits);
    least = std::min(least, static_cast<std::int16_t>((bits - 1) & 0x7FFF));
  }
  return bfloat16_to_float(least + 1);
}

}  // namespace needlefish
