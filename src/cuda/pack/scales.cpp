#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/codes.h"
#include "core/errors.h"
#include "core/scales.h"
#include "cuda/pack/rows.h"

namespace needlefish::cuda {
namespace {

using layout::Element;

struct SlotPlace {
  std::int64_t index;  // In the plain weight's [N, G] arrays.
  std::size_t scale;
  std::size_t zero_point;
};

template <class Visit>
void for_each_slot(const Geometry& geometry, std::int64_t row, Visit visit) {
  const layout::RecordFormat format = geometry.sections.format;
  const int channel = Geometry::channel_of(row);
  std::size_t record = geometry.record_offset(row, 0);
  int slot = 0;
  for (const std::int32_t group : geometry.plan.slot_group) {
    visit(SlotPlace{row * geometry.info.groups + group,
                    record + scale_offset(format, slot, channel),
                    record + zero_point_offset(format, slot, channel)});
    if (++slot == format.slots) {
      slot = 0;
      record += record_bytes(format);
    }
  }
}

// A row's largest scale, counted as larger where a float zero point lies outside the codes' range
// and so makes larger weights. Minimums are moved with the scales, so they count as scales.
double largest_scale(const QuantizedView& weight, layout::RecordFormat format, std::int64_t row) {
  const WeightInfo& info = weight.info;
  std::vector<float> scales(info.groups);
  load_scales(weight.scales.data(), info.scale_type, row * info.groups, scales);
  const double largest_code = (1 << stored_bits(format)) - 1;
  double largest = 0;
  for (std::int64_t group = 0; group < info.groups; ++group) {
    double reach = 1;
    if (has_float_zero_points(info.scheme)) {
      const double zero_point =
          load_scale(weight.zero_points.data(), info.scale_type, row * info.groups + group);
      if (format.has_minimums) {
        largest = std::max(largest, std::abs(zero_point));
      } else {
        reach = std::max({1.0, zero_point / largest_code, 1 - zero_point / largest_code});
      }
    }
    largest = std::max(largest, std::abs(scales[group]) * reach);
  }
  return largest;
}

void check_magnitude(double scale, std::int64_t row) {
  require(std::abs(scale) < std::ldexp(1.0, layout::kScaleExponentLimit),
          "pack: on a GPU, scales must be below 2^", layout::kScaleExponentLimit, ", got ", scale,
          " in row ", row);
}

// The factor that is taken out of a row's scales: its only scale, or else a power of two.
float common_factor(const QuantizedView& weight, layout::RecordFormat format, std::int64_t row) {
  const double largest = largest_scale(weight, format, row);
  check_magnitude(largest, row);
  if (format.scale == Element::kNone) {
    return load_scale(weight.scales.data(), weight.info.scale_type, row);
  }
  // Scales must not go down, which could lose bits. E4M3's whole range suits the kernels as it is.
  const int top = top_scale_exponent(format.scale);
  if (format.scale == Element::kFloat8E4M3) return std::ldexp(1.0F, top);
  return std::ldexp(1.0F, largest == 0 ? 0 : std::min(std::ilogb(largest), top));
}

// A record holds a scale times this. Doubles keep every step exact.
double normaliser(layout::RecordFormat format, float common) {
  if (format.scale == Element::kNone) return 1;
  return std::ldexp(1.0 / common, top_scale_exponent(format.scale));
}

int integer_zero_point(const QuantizedView& weight, std::int64_t index) {
  return weight.zero_points.empty() ? middle_code(weight.info.scheme.weight)
                                    : weight.zero_points[index];
}

// The size of a slot's scale, and the most steps that one of its codes is from the zero point.
struct SlotReach {
  double step;
  int steps;
};

std::vector<SlotReach> reach_of_slots(const QuantizedView& weight,
                                      std::span<const std::uint8_t> codes, const ColumnPlan& plan,
                                      std::int64_t row) {
  const WeightInfo& info = weight.info;
  std::vector<SlotReach> slots;
  slots.reserve(plan.slot_group.size());
  std::int64_t first = 0;
  for (const std::int32_t group : plan.slot_group) {
    const std::int64_t index = row * info.groups + group;
    const int zero_point = integer_zero_point(weight, index);
    auto low = static_cast<std::uint8_t>(zero_point);
    std::uint8_t high = low;
    const auto include = [&](std::int64_t column) {
      low = std::min(low, codes[column]);
      high = std::max(high, codes[column]);
    };
    const std::int64_t end = first + plan.slot_size;
    if (plan.source_column.empty()) {
      for (std::int64_t column = first; column < std::min(end, info.k); ++column) include(column);
    } else {
      for (std::int64_t position = first; position < end; ++position) {
        if (plan.source_column[position] != kNoColumn) include(plan.source_column[position]);
      }
    }
    slots.push_back({std::abs(load_scale(weight.scales.data(), info.scale_type, index)),
                     std::max(zero_point - low, high - zero_point)});
    first = end;
  }
  return slots;
}

// Whether folding into int8 moves each of the slot's weights by under a quarter of its step.
// FoldedInt4 rounds the step to sixteenths of an int8 code, and then each weight to a whole one.
bool folds_closely(SlotReach slot, double largest_weight) {
  if (slot.step == 0 || slot.steps == 0) return true;
  const double step = slot.step / largest_weight * highest_code(layout::TokenCode::kInt8);
  const double kernel_error = 0x1p-20 * step;  // Kernels work the step out in float32.
  const double step_error = std::abs(std::round(16 * step) / 16 - step) + kernel_error;
  const bool is_whole = std::abs(std::round(step) - step) < 1.0 / 64;
  return slot.steps * step_error + (is_whole ? 0 : 0.5) < step / 4;
}

// Stores the unit that the row is folded in, and returns whether it folds closely.
bool pack_largest_weight(const QuantizedView& weight, std::span<const std::uint8_t> codes,
                         const Geometry& geometry, std::int64_t row, float common,
                         std::byte* packed) {
  const std::vector<SlotReach> slots = reach_of_slots(weight, codes, geometry.plan, row);
  double largest = 0x1p-100 * common;  // Kernels divide by it.
  for (const auto& [step, steps] : slots) largest = std::max(largest, step * steps);
  store_float(packed + geometry.sections.channel_extras, FloatType::kFloat32, row,
              static_cast<float>(largest / common));
  return std::ranges::all_of(slots, [&](SlotReach slot) { return folds_closely(slot, largest); });
}

// Stores the sum of a row's decoded codes, for a weight that has one group.
void pack_weight_sum(const QuantizedView& weight, std::span<const std::uint8_t> codes,
                     const Sections& sections, std::int64_t row, std::byte* packed) {
  const auto offset = static_cast<std::int32_t>(codes.size()) * integer_zero_point(weight, row);
  const std::int32_t sum =
      std::accumulate(codes.begin(), codes.end(), -offset) * widening_factor(sections.format);
  std::memcpy(packed + sections.channel_extras + row * sizeof sum, &sum, sizeof sum);
}

// Whether the row has the scales of its strip's channel 0, or of channel 0 or 1, by its parity.
layout::u32 sharing_traits(const QuantizedView& weight, std::int64_t row) {
  const std::int64_t bytes = weight.info.groups * size_of(weight.info.scale_type);
  const auto has_scales_of = [&](std::int64_t other) {
    return std::ranges::equal(weight.scales.subspan(row * bytes, bytes),
                              weight.scales.subspan(other * bytes, bytes));
  };
  const std::int64_t first = row - Geometry::channel_of(row);
  return (has_scales_of(first) ? layout::kScalesAreShared : 0) |
         (has_scales_of(first + row % 2) ? layout::kScalesAlternate : 0);
}

}  // namespace

layout::u32 pack_scales(const QuantizedView& weight, std::span<const std::uint8_t> row_codes,
                        const Geometry& geometry, std::int64_t row, std::byte* packed) {
  const WeightInfo& info = weight.info;
  const Sections& sections = geometry.sections;
  if (has_two_levels(sections.format)) {
    pack_superblocks(weight, geometry, row, packed);
    return 0;
  }
  const float common = common_factor(weight, sections.format, row);
  double channel_scale = common;
  if (info.channel_scales != ChannelScales::kNone) {
    const float given = weight.channel_scales[row];
    store_float(packed + sections.factors, FloatType::kFloat32, 2 * row, common);
    store_float(packed + sections.factors, FloatType::kFloat32, 2 * row + 1, given);
    channel_scale = info.channel_scales == ChannelScales::kDivide ? channel_scale / given
                                                                  : channel_scale * given;
    check_magnitude(channel_scale, row);
  }
  store_float(packed + sections.channel_scales, FloatType::kFloat32, row,
              static_cast<float>(channel_scale));
  layout::u32 traits = sharing_traits(weight, row);
  if (can_fold(sections.format)) {
    if (pack_largest_weight(weight, row_codes, geometry, row, common, packed)) {
      traits |= layout::kFoldsClosely;
    }
  } else if (sections.has_weight_sums()) {
    pack_weight_sum(weight, row_codes, sections, row, packed);
  }

  const double factor = normaliser(sections.format, common);
  const int zero_point_bytes = zero_point_size(info);
  for_each_slot(geometry, row, [&](const SlotPlace& place) {
    if (sections.format.scale != Element::kNone) {
      const float scale = load_scale(weight.scales.data(), info.scale_type, place.index);
      store_scale(packed + place.scale, info.scale_type, 0, static_cast<float>(scale * factor));
    }
    if (sections.format.has_minimums) {
      const float minimum = load_scale(weight.zero_points.data(), info.scale_type, place.index);
      return store_scale(packed + place.zero_point, info.scale_type, 0,
                         static_cast<float>(minimum * factor));
    }
    for (int i = 0; i < zero_point_bytes; ++i) {
      packed[place.zero_point + i] =
          std::byte{weight.zero_points[place.index * zero_point_bytes + i]};
    }
  });
  return traits;
}

void unpack_scales(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                   const QuantizedBuffers& weight) {
  const WeightInfo& info = geometry.info;
  const Sections& sections = geometry.sections;
  if (has_two_levels(sections.format)) return unpack_superblocks(packed, geometry, row, weight);
  float common = load_float(packed + sections.channel_scales, FloatType::kFloat32, row);
  if (info.channel_scales != ChannelScales::kNone) {
    common = load_float(packed + sections.factors, FloatType::kFloat32, 2 * row);
    weight.channel_scales[row] =
        load_float(packed + sections.factors, FloatType::kFloat32, 2 * row + 1);
  }

  const double factor = normaliser(sections.format, common);
  const int zero_point_bytes = zero_point_size(info);
  for_each_slot(geometry, row, [&](const SlotPlace& place) {
    const float stored = sections.format.scale == Element::kNone
                             ? common
                             : load_scale(packed + place.scale, info.scale_type, 0);
    store_scale(weight.scales.data(), info.scale_type, place.index,
                static_cast<float>(stored / factor));
    if (sections.format.has_minimums) {
      const float minimum = load_scale(packed + place.zero_point, info.scale_type, 0);
      return store_scale(weight.zero_points.data(), info.scale_type, place.index,
                         static_cast<float>(minimum / factor));
    }
    for (int i = 0; i < zero_point_bytes; ++i) {
      weight.zero_points[place.index * zero_point_bytes + i] =
          std::to_integer<std::uint8_t>(packed[place.zero_point + i]);
    }
  });
}

}  // namespace needlefish::cuda
