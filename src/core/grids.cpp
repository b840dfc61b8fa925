#include "core/grids.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/scales.h"

namespace needlefish {
namespace {

// A value up to this saturates to 6 with no more error than rounding between 4 and 6 has.
constexpr double kFp4Reach = 7;

// Converts a float's bits to an integer that sorts as the float does, or converts back.
std::int32_t flip_if_negative(std::int32_t bits) { return bits ^ ((bits >> 31) & 0x7FFFFFFF); }

// How far a group reaches on each side of zero. Neither is negative.
double below(Extent extent) { return std::max(0.0F, -extent.lowest); }
double above(Extent extent) { return std::max(0.0F, extent.highest); }
double magnitude(Extent extent) { return std::max(below(extent), above(extent)); }

// Rounds a scale up to a 16-bit `type`, so that the grid still covers the group and the scale
// cannot underflow to zero.
float round_up(double scale, ScaleType type) {
  const auto with = [=](auto narrow, auto widen) {
    const std::uint16_t bits = narrow(static_cast<float>(scale));
    return widen(bits + (widen(bits) < scale ? 1 : 0));
  };
  return type == ScaleType::kFloat16 ? with(float_to_float16, float16_to_float)
                                     : with(float_to_bfloat16, bfloat16_to_float);
}

Grid grid_of(float scale, float zero_point = 0) { return {scale, scale, zero_point}; }

// There are more codes below the middle one than above. The scale's sign turns that longer side
// toward the largest magnitude, and the shorter side may fall short by half a step.
Grid symmetric_grid(Extent extent, const WeightInfo& info) {
  const auto middle = static_cast<float>(middle_code(info.scheme.weight));
  const double shorter = std::min(below(extent), above(extent));
  const float step =
      round_up(std::max(magnitude(extent) / middle, shorter / (middle - 0.5)), info.scale_type);
  return grid_of(above(extent) > below(extent) ? -step : step, middle);
}

Grid integer_zero_point_grid(Extent extent, const WeightInfo& info) {
  const float step =
      round_up((below(extent) + above(extent)) / largest_code(info.scheme.weight), info.scale_type);
  if (step == 0) return grid_of(0, static_cast<float>(middle_code(info.scheme.weight)));
  return grid_of(step, static_cast<float>(std::lround(below(extent) / step)));
}

// This grid is centred on the group, so it need not include zero.
Grid float_zero_point_grid(Extent extent, const WeightInfo& info) {
  const double steps = largest_code(info.scheme.weight);
  const double width = double{extent.highest} - extent.lowest;
  const double centre = (double{extent.highest} + extent.lowest) / 2;
  // Rounding the zero point slides the grid by up to roundoff * (steps * step / 2 + |centre|).
  // Each end must still come within half a step.
  const double roundoff = info.scale_type == ScaleType::kFloat16 ? 0x1.01p-11 : 0x1.01p-8;
  const double allowing_slide =
      (width + 2 * roundoff * std::abs(centre)) / (steps + 1 - roundoff * steps);
  const double keeping_zero_point_finite = std::abs(centre) * 0x1p-15;
  const float step = round_up(std::max({width / steps, allowing_slide, keeping_zero_point_finite}),
                              info.scale_type);
  if (step == 0) return grid_of(0, static_cast<float>(middle_code(info.scheme.weight)));
  return grid_of(step, round_to(float_type_of(info.scale_type),
                                static_cast<float>(steps / 2 - centre / step)));
}

Grid integer_grid(Extent extent, const WeightInfo& info) {
  if (info.scheme.zero_points == ZeroPoints::kNone) return symmetric_grid(extent, info);
  return info.scheme.zero_points == ZeroPoints::kInteger ? integer_zero_point_grid(extent, info)
                                                         : float_zero_point_grid(extent, info);
}

Grid nvfp4_grid(Extent extent, float divisor) {
  const double largest = magnitude(extent) * divisor;
  std::uint8_t bits = float_to_e4m3(static_cast<float>(largest / kLargestE2m1));
  if (e4m3_to_float(bits) * kFp4Reach < largest) ++bits;  // Subnormal scales lie far apart.
  return {e4m3_to_float(bits), e4m3_to_float(bits) / divisor, 0};
}

// The least power of two that reaches the group.
Grid mxfp4_grid(Extent extent) {
  const double least = std::max(magnitude(extent) / kFp4Reach, 0x1p-127);
  // Any bit of the fraction carries into the exponent.
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << 52) - 1;
  const std::uint64_t bits = (std::bit_cast<std::uint64_t>(least) + kFraction) & ~kFraction;
  return grid_of(static_cast<float>(std::bit_cast<double>(bits)));
}

void encode_integers(std::span<const float> values, Grid grid, WeightElement element, double limit,
                     std::span<std::uint8_t> codes) {
  const auto overflows = [&](double code) {
    return std::abs((code - grid.zero_point) * grid.step) > limit;
  };
  std::int16_t low = 0;
  auto high = static_cast<std::int16_t>(largest_code(element));
  while (low < high && overflows(low)) ++low;
  while (low < high && overflows(high)) --high;
  const auto whole = static_cast<std::int32_t>(grid.zero_point);
  const float fraction = grid.zero_point - static_cast<float>(whole);
  // Floats near this are 1 apart: adding it rounds to nearest even, into the low bits.
  constexpr float kRounder = 0x1.8p23F;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto rounded = std::bit_cast<std::int32_t>(values[i] / grid.step + fraction + kRounder);
    const auto code = static_cast<std::int16_t>(rounded + whole);
    codes[i] = static_cast<std::uint8_t>(std::min(std::max(code, low), high));
  }
}

// The value of the largest code, from `code` down, that stays within the limit.
float largest_within(WeightElement element, std::uint8_t code, double step, double limit) {
  const ElementTraits traits = traits_of(element);
  while (code_value(traits, code) * step > limit) --code;
  return code_value(traits, code);
}

// `top` is the element's largest value.
template <std::uint8_t (*kNarrow)(float, float)>
void encode_floats(std::span<const float> values, float step, WeightElement element, float top,
                   double limit, std::span<std::uint8_t> codes) {
  const float largest = largest_within(element, kNarrow(top, top), step, limit);
  for (std::size_t i = 0; i < values.size(); ++i) codes[i] = kNarrow(values[i] / step, largest);
}

}  // namespace

// Compares integers, which vectorises where a float maximum does not.
Extent find_extent(std::span<const float> values) {
  std::int32_t lowest = std::numeric_limits<std::int32_t>::max();
  std::int32_t highest = std::numeric_limits<std::int32_t>::min();
  for (const float value : values) {
    const std::int32_t key = flip_if_negative(std::bit_cast<std::int32_t>(value));
    lowest = std::min(lowest, key);
    highest = std::max(highest, key);
  }
  return {std::bit_cast<float>(flip_if_negative(lowest)),
          std::bit_cast<float>(flip_if_negative(highest))};
}

float nvfp4_divisor(Extent whole_weight) {
  const double largest = magnitude(whole_weight);
  if (largest == 0) return 1;
  // The cap keeps both it and its reciprocal normal floats.
  return static_cast<float>(std::min(kLargestE4m3 * kLargestE2m1 / largest, 0x1p126));
}

Grid choose_grid(Extent extent, const WeightInfo& info, float divisor) {
  switch (info.scheme.weight) {
    case WeightElement::kInt2:
    case WeightElement::kInt3:
    case WeightElement::kInt4:
    case WeightElement::kInt8:
      return integer_grid(extent, info);
    case WeightElement::kFp8:
      return grid_of(round_up(magnitude(extent) / kLargestE4m3, info.scale_type));
    case WeightElement::kFp4:
      return info.scheme == kNvfp4 ? nvfp4_grid(extent, divisor) : mxfp4_grid(extent);
    case WeightElement::kFloat:
      break;
  }
  refuse("quantize: only quantised weights have a grid, got ", info.scheme);
}

void encode(std::span<const float> values, Grid grid, WeightElement element, double limit,
            std::span<std::uint8_t> codes) {
  if (grid.step == 0) {
    std::ranges::fill(codes, zero_code(element));
    return;
  }
  switch (element) {
    case WeightElement::kInt2:
    case WeightElement::kInt3:
    case WeightElement::kInt4:
    case WeightElement::kInt8:
      return encode_integers(values, grid, element, limit, codes);
    case WeightElement::kFp8:
      return encode_floats<float_to_e4m3>(values, grid.step, element, kLargestE4m3, limit, codes);
    case WeightElement::kFp4:
      return encode_floats<float_to_e2m1>(values, grid.step, element, kLargestE2m1, limit, codes);
    case WeightElement::kFloat:
      break;
  }
  refuse("quantize: only quantised weights have codes, got floats");
}

}  // namespace needlefish
