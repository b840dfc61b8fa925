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

// Rounds a scale up to `type`, so that the grid still covers the group and the scale cannot
// underflow to zero.
float round_up(double scale, ScaleType type) {
  if (type == ScaleType::kFloat32) {
    const auto nearest = static_cast<float>(scale);
    return nearest < scale ? std::nextafter(nearest, std::numeric_limits<float>::max()) : nearest;
  }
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

// The grid starts at `minimum`, and its last code reaches the group's highest value.
Grid grid_from(float minimum, Extent extent, const WeightInfo& info) {
  const double width = std::max(0.0, double{extent.highest} - minimum);
  const float step = round_up(width / largest_code(info.scheme.weight), info.scale_type);
  return {.scale = step, .step = step, .zero_point = 0, .minimum = minimum};
}

// The minimum is the group's lowest value, rounded down.
Grid minimum_grid(Extent extent, const WeightInfo& info) {
  const FloatType type = float_type_of(info.scale_type);
  float minimum = round_to(type, extent.lowest);
  if (minimum > extent.lowest) {
    const double roundoff = type == FloatType::kFloat16 ? 0x1p-10 : 0x1p-7;
    minimum =
        round_to(type, minimum - round_up(std::abs(extent.lowest) * roundoff, info.scale_type));
  }
  require(std::isfinite(minimum), "quantize: a minimum must fit ", type, ", got ", extent.lowest);
  return grid_from(minimum, extent, info);
}

Grid integer_grid(Extent extent, const WeightInfo& info) {
  switch (info.scheme.zero_points) {
    case ZeroPoints::kNone:
      break;
    case ZeroPoints::kInteger:
      return integer_zero_point_grid(extent, info);
    case ZeroPoints::kFloat:
      return float_zero_point_grid(extent, info);
    case ZeroPoints::kMinimum:
      return minimum_grid(extent, info);
  }
  return symmetric_grid(extent, info);
}

// A table may reach further on one side, and a negative scale turns that side around.
Grid table_grid(Extent extent, const WeightInfo& info) {
  const auto [lowest, highest] = std::ranges::minmax(traits_of(info.scheme.weight).values);
  const double upright = std::max(below(extent) / -lowest, above(extent) / highest);
  const double turned = std::max(above(extent) / -lowest, below(extent) / highest);
  const float step = round_up(std::min(upright, turned), info.scale_type);
  return grid_of(turned < upright ? -step : step);
}

// Rounds each of a superblock's scales or minimums away from zero, to a multiple of one float16.
void share_factor(std::span<Grid> grids, float Grid::* field, const Scheme& scheme) {
  float largest = 0;
  for (const Grid& grid : grids) largest = std::max(largest, std::abs(grid.*field));
  if (largest == 0) return;
  const float factor =
      round_up(double{largest} / highest_multiplier(scheme.multiplier_bits), ScaleType::kFloat16);
  require(std::isfinite(factor), "quantize: the scales of ", scheme,
          " must be small multiples of a float16, got ", largest);
  for (Grid& grid : grids) {
    const auto multiplier = static_cast<float>(std::ceil(std::abs(double{grid.*field}) / factor));
    grid.*field = std::copysign(multiplier * factor, grid.*field) + 0.0F;
  }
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
    return std::abs((code - grid.zero_point) * grid.step + grid.minimum) > limit;
  };
  std::int16_t low = 0;
  auto high = static_cast<std::int16_t>(largest_code(element));
  while (low < high && overflows(low)) ++low;
  while (low < high && overflows(high)) --high;
  if (grid.minimum != 0) {  // A value's distance from the minimum could overflow a float.
    std::ranges::transform(values, codes.begin(), [&](double value) {
      const double steps = std::clamp<double>((value - grid.minimum) / grid.step, low, high);
      return static_cast<std::uint8_t>(std::lrint(steps));
    });
    return;
  }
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

void encode_by_table(std::span<const float> values, float step, WeightElement element, double limit,
                     std::span<std::uint8_t> codes) {
  const std::span table = traits_of(element).values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float wanted = values[i] / step;
    float least = std::numeric_limits<float>::infinity();
    for (std::uint8_t code = 0; code < 16; ++code) {
      const float distance = std::abs(table[code] - wanted);
      if (distance >= least || std::abs(double{table[code]} * step) > limit) continue;
      least = distance;
      codes[i] = code;
    }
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
    case WeightElement::kInt5:
    case WeightElement::kInt6:
    case WeightElement::kInt8:
      return integer_grid(extent, info);
    case WeightElement::kFp8:
      return grid_of(round_up(magnitude(extent) / kLargestE4m3, info.scale_type));
    case WeightElement::kFp4:
      return info.scheme == kNvfp4 ? nvfp4_grid(extent, divisor) : mxfp4_grid(extent);
    case WeightElement::kNf4:
    case WeightElement::kIq4:
    case WeightElement::kBnbFp4:
      return table_grid(extent, info);
    case WeightElement::kFloat:
      break;
  }
  refuse("quantize: only quantised weights have a grid, got ", info.scheme);
}

void choose_superblock_grids(std::span<const Extent> extents, const WeightInfo& info,
                             std::span<Grid> grids) {
  if (info.scheme.zero_points == ZeroPoints::kMinimum) {
    // Minimums all have one sign, as unsigned multipliers need. The scales then start from them.
    for (std::size_t i = 0; i < grids.size(); ++i)
      grids[i].minimum = std::min(extents[i].lowest, 0.0F);
    share_factor(grids, &Grid::minimum, info.scheme);
    for (std::size_t i = 0; i < grids.size(); ++i)
      grids[i] = grid_from(grids[i].minimum, extents[i], info);
  } else {
    for (std::size_t i = 0; i < grids.size(); ++i) grids[i] = choose_grid(extents[i], info, 1);
  }
  share_factor(grids, &Grid::scale, info.scheme);
  for (Grid& grid : grids) grid.step = grid.scale;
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
    case WeightElement::kInt5:
    case WeightElement::kInt6:
    case WeightElement::kInt8:
      return encode_integers(values, grid, element, limit, codes);
    case WeightElement::kFp8:
      return encode_floats<float_to_e4m3>(values, grid.step, element, kLargestE4m3, limit, codes);
    case WeightElement::kFp4:
      return encode_floats<float_to_e2m1>(values, grid.step, element, kLargestE2m1, limit, codes);
    case WeightElement::kNf4:
    case WeightElement::kIq4:
    case WeightElement::kBnbFp4:
      return encode_by_table(values, grid.step, element, limit, codes);
    case WeightElement::kFloat:
      break;
  }
  refuse("quantize: only quantised weights have codes, got floats");
}

}  // namespace needlefish
