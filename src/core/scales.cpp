#include "core/scales.h"

#include <algorithm>
#include <iterator>

#include "core/codes.h"

namespace needlefish {

void load_scales(const void* data, ScaleType type, std::int64_t first, std::span<float> values) {
  if (size_of(type) > 1) return load_floats(data, float_type_of(type), first, 1, values);
  const std::span bytes(static_cast<const std::uint8_t*>(data) + first, values.size());
  if (type == ScaleType::kFloat8E4M3) {
    std::ranges::transform(bytes, values.begin(), e4m3_to_float);
  } else {
    std::ranges::transform(bytes, values.begin(), e8m0_to_float);
  }
}

void load_zero_points(const QuantizedView& weight, std::int64_t row, std::span<float> values) {
  const WeightInfo& info = weight.info;
  switch (info.scheme.zero_points) {
    case ZeroPoints::kNone:
      std::ranges::fill(values, static_cast<float>(implied_zero_point(info.scheme.weight)));
      break;
    case ZeroPoints::kInteger:
      std::ranges::copy(weight.zero_points.subspan(row * info.groups, info.groups), values.begin());
      break;
    case ZeroPoints::kFloat:
    case ZeroPoints::kMinimum:
      load_scales(weight.zero_points.data(), info.scale_type, row * info.groups, values);
      break;
  }
}

}  // namespace needlefish
