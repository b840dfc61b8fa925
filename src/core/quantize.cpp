#include "needlefish/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "core/scales.h"

namespace needlefish {
namespace {

// How far a group reaches on each side of zero. Neither is negative.
struct Extent {
  double below;
  double above;
};

// A group's codes stand for (code - zero_point) * scale.
struct Grid {
  float scale;
  int zero_point;
};

// Compares bit patterns, which vectorises where a float maximum does not. The largest signed one
// is the largest positive float, and the largest unsigned one is the most negative.
Extent find_extent(std::span<const float> values) {
  std::int32_t highest = 0;
  auto lowest = std::bit_cast<std::uint32_t>(-0.0F);
  for (const float value : values) {
    highest = std::max(highest, std::bit_cast<std::int32_t>(value));
    lowest = std::max(lowest, std::bit_cast<std::uint32_t>(value));
  }
  return {-std::bit_cast<float>(lowest), std::bit_cast<float>(highest)};
}

// Rounds to a 16-bit type. Upward, so that the grid still covers the group, and so that a scale
// cannot underflow to zero.
float round_scale_up(double scale, ScaleType type) {
  const auto round_up = [=](auto narrow, auto widen) {
    const std::uint16_t bits = narrow(static_cast<float>(scale));
    return widen(bits + (widen(bits) < scale ? 1 : 0));
  };
  return type == ScaleType::kFloat16 ? round_up(float_to_float16, float16_to_float)
                                     : round_up(float_to_bfloat16, bfloat16_to_float);
}

// There are more codes below the middle one than above. The scale's sign turns that longer side
// toward the largest magnitude, and the shorter side may fall short by half a step.
Grid symmetric_grid(Extent extent, const WeightInfo& info) {
  const int middle = middle_code(info.scheme.weight);
  const auto [shorter, longer] = std::minmax(extent.below, extent.above);
  const float step =
      round_scale_up(std::max(longer / middle, shorter / (middle - 0.5)), info.scale_type);
  return {extent.above > extent.below ? -step : step, middle};
}

Grid asymmetric_grid(Extent extent, const WeightInfo& info) {
  const float step = round_scale_up(
      (extent.below + extent.above) / largest_code(info.scheme.weight), info.scale_type);
  if (step == 0) return {0, middle_code(info.scheme.weight)};
  return {step, static_cast<int>(std::lround(extent.below / step))};
}

double largest_finite(FloatType type) {
  if (type == FloatType::kFloat32) return std::numeric_limits<float>::max();
  return type == FloatType::kFloat16 ? float16_to_float(0x7BFF) : bfloat16_to_float(0x7F7F);
}

// Uses no code that stands for a magnitude above `limit`.
void encode(std::span<const float> values, Grid grid, WeightElement element, double limit,
            std::span<std::uint8_t> codes) {
  if (grid.scale == 0) {
    std::ranges::fill(codes, grid.zero_point);
    return;
  }
  const int largest = largest_code(element);
  const auto reach = static_cast<int>(std::min<double>(limit / std::abs(grid.scale), largest));
  const auto low = static_cast<std::int16_t>(std::max(grid.zero_point - reach, 0));
  const auto high = static_cast<std::int16_t>(std::min(grid.zero_point + reach, largest));
  // Floats near this are 1 apart: adding it rounds to nearest even, into the low bits.
  constexpr float kRounder = 0x1.8p23F;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto rounded = std::bit_cast<std::int32_t>(values[i] / grid.scale + kRounder);
    const auto code = static_cast<std::int16_t>(rounded + grid.zero_point);
    codes[i] = static_cast<std::uint8_t>(std::min(std::max(code, low), high));
  }
}

}  // namespace

WeightInfo quantized_info(const MatrixView& weight, const Scheme& scheme) {
  require(is_integer(scheme.weight) && scheme.zero_points != ZeroPoints::kFloat &&
              !scheme.per_tensor && scheme.block_rows == 0,
          "quantize: needs integers in groups or channels, got ", scheme);
  check_dimension("quantize", "K", weight.columns);
  WeightInfo info{
      .scheme = scheme,
      .scale_type = weight.type == FloatType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16,
      .n = weight.rows,
      .k = weight.columns,
  };
  info.groups = divide_up(info.k, columns_per_group(info));
  check_info("quantize", info);
  return info;
}

void quantize(const MatrixView& weight, const Scheme& scheme, const QuantizedBuffers& out,
              const ParallelFor& parallel_for) {
  const WeightInfo info = quantized_info(weight, scheme);
  require(weight.data != nullptr, "quantize: the weight must have data, got a null pointer");
  check_buffers("quantize", info, out);

  const std::int64_t group_size = columns_per_group(info);
  const double limit = largest_finite(weight.type);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> row_values(info.k);
    for (std::int64_t row = begin; row < end; ++row) {
      load_floats(weight.data, weight.type, row * weight.row_stride, weight.column_stride,
                  row_values);
      check_finite("quantize", "the weight", row, row_values);
      for (std::int64_t group = 0; group < info.groups; ++group) {
        const std::int64_t first = group * group_size;
        const std::int64_t count = std::min(group_size, info.k - first);
        const auto values = std::span(row_values).subspan(first, count);
        const Extent extent = find_extent(values);
        const Grid grid = scheme.zero_points == ZeroPoints::kInteger ? asymmetric_grid(extent, info)
                                                                     : symmetric_grid(extent, info);
        encode(values, grid, scheme.weight, limit, out.codes.subspan(row * info.k + first, count));
        const std::int64_t index = row * info.groups + group;
        store_scale(out.scales.data(), info.scale_type, index, grid.scale);
        if (scheme.zero_points == ZeroPoints::kInteger)
          out.zero_points[index] = static_cast<std::uint8_t>(grid.zero_point);
      }
    }
  });
}

QuantizedWeight quantize(const MatrixView& weight, const Scheme& scheme,
                         const ParallelFor& parallel_for) {
  QuantizedWeight quantized(quantized_info(weight, scheme));
  quantize(weight, scheme, quantized.buffers(), parallel_for);
  return quantized;
}

}  // namespace needlefish
