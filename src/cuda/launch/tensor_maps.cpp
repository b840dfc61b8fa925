#include "cuda/launch/tensor_maps.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/runtime/driver.h"
#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

struct Matrix {
  const void* data;
  int element_bytes;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;  // In bytes.
};

layout::TensorMap encode(const Matrix& matrix, int box_rows, int box_bytes, bool swizzles = true) {
  static_assert(sizeof(layout::TensorMap) == sizeof(CUtensorMap));
  const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(matrix.columns),
                                        static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = matrix.pitch;
  const std::array<cuuint32_t, 2> box{static_cast<cuuint32_t>(box_bytes / matrix.element_bytes),
                                      static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  constexpr std::array kTypes{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                              CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const auto swizzle = box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap encoded;
  check(driver().encode_tensor_map(
            &encoded, kTypes.at(matrix.element_bytes / 2), 2, const_cast<void*>(matrix.data),
            sizes.data(), &row_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map for TMA");
  return std::bit_cast<layout::TensorMap>(encoded);
}

}  // namespace

layout::ForeignMaps encode_maps(const layout::LinearArguments& arguments, std::int64_t x_columns,
                                const layout::Operands& operands, const layout::Tiling& tiling) {
  layout::ForeignMaps maps{};
  const int m = arguments.m;
  const Matrix x{arguments.x, bytes_of(operands.x), m, x_columns, arguments.x_stride};
  const int box_bytes = std::min(x_row_bytes(tiling, operands), layout::kSwizzledRowBytes);
  if (m >= tiling.tokens) maps.x = encode(x, tiling.tokens, box_bytes);
  if (m % tiling.tokens > 0) maps.last_x = encode(x, m % tiling.tokens, box_bytes);
  if (stages_output(tiling, operands)) {
    const std::int64_t columns = output_column(operands, arguments.n);
    maps.y = encode({arguments.y, 2, m, columns, 2 * columns}, staged_box_tokens(tiling),
                    staged_row_bytes(operands));
  }
  for (int index = 0; index < layout::kPlanes && is_foreign(operands.format); ++index) {
    const auto plane = static_cast<layout::Plane>(index);
    const layout::Box box = box_of(operands.format, plane);
    const auto& [data, rows, row_bytes] = arguments.foreign[plane];
    if (box.rows == 0) continue;
    maps.planes[index] = encode({data, 4, rows, row_bytes / 4, row_bytes}, box.rows, box.row_bytes,
                                has_row_for_each_channel(operands.format, plane));
  }
  return maps;
}

}  // namespace needlefish::cuda
