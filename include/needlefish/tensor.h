// Views of memory that the caller owns.
#pragma once

#include <cstdint>
#include <string_view>

namespace needlefish {

enum class FloatType : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr int size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// "float32", "float16" or "bfloat16".
std::string_view to_string(FloatType type);

// Strides count elements, and may be zero.
struct MatrixView {
  const void* data = nullptr;
  FloatType type = FloatType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
};

}  // namespace needlefish
