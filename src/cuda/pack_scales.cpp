#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/codes.h"
#include "core/errors.h"
#include "core/scales.h"
#include "cuda/pack_rows.h"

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
// and so makes larger weights.
double largest_scale(const QuantizedView& weight, layout::RecordFormat format, std::int64_t row) {
  const WeightInfo& info = weight.info;
  std::vector<float> scales(info.groups);
  load_scales(weight.scales.data(), info.scale_type, row * info.groups, scales);
  const double largest_code = (1 << bits_of(format.code)) - 1;
  double largest = 0;
  for (std::int64_t group = 0; group < info.groups; ++group) {
    double reach = 1;
    if (info.scheme.zero_points == ZeroPoints::kFloat) {
      const double zero_point =
          load_scale(weight.zero_points.data(), info.scale_type, row * info.groups + group);
      reach = std::max({1.0, zero_point / largest_code, 1 - zero_point / largest_code});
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

// What is taken out of a row's scales: its only one, or else a power of two.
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

// Of a row's integers, less their zero points, times their scales.
double largest_weight(const QuantizedView& weight, const ColumnPlan& plan, std::int64_t row) {
  const WeightInfo& info = weight.info;
  const std::uint8_t* const codes = weight.codes.data() + row * info.k;
  double largest = 0;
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
    const double scale = load_scale(weight.scales.data(), info.scale_type, index);
    largest = std::max(largest, std::abs(scale) * std::max(zero_point - low, high - zero_point));
    first = end;
  }
  return largest;
}

void pack_extras(const QuantizedView& weight, const Geometry& geometry, std::int64_t row,
                 float common, std::byte* packed) {
  const Sections& sections = geometry.sections;
  std::byte* const extras = packed + sections.channel_extras;
  if (can_fold(sections.format)) {
    constexpr double kLeast = 0x1p-100;  // Kernels divide by it.
    const double largest = largest_weight(weight, geometry.plan, row) / common;
    store_float(extras, FloatType::kFloat32, row, static_cast<float>(std::max(largest, kLeast)));
  } else if (sections.has_weight_sums()) {  // There is one group.
    const auto codes = weight.codes.subspan(row * weight.info.k, weight.info.k);
    const auto offset = static_cast<std::int32_t>(codes.size()) * integer_zero_point(weight, row);
    const std::int32_t sum =
        std::accumulate(codes.begin(), codes.end(), -offset) * widening_factor(sections.format);
    std::memcpy(extras + row * sizeof sum, &sum, sizeof sum);
  }
}

}  // namespace

void pack_scales(const QuantizedView& weight, const Geometry& geometry, std::int64_t row,
                 std::byte* packed) {
  const WeightInfo& info = weight.info;
  const Sections& sections = geometry.sections;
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
  pack_extras(weight, geometry, row, common, packed);

  const double factor = normaliser(sections.format, common);
  const int zero_point_bytes = zero_point_size(info);
  for_each_slot(geometry, row, [&](const SlotPlace& place) {
    if (sections.format.scale != Element::kNone) {
      const float scale = load_scale(weight.scales.data(), info.scale_type, place.index);
      store_scale(packed + place.scale, info.scale_type, 0, static_cast<float>(scale * factor));
    }
    for (int i = 0; i < zero_point_bytes; ++i) {
      packed[place.zero_point + i] =
          std::byte{weight.zero_points[place.index * zero_point_bytes + i]};
    }
  });
}

void unpack_scales(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                   const QuantizedBuffers& weight) {
  const WeightInfo& info = geometry.info;
  const Sections& sections = geometry.sections;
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
    for (int i = 0; i < zero_point_bytes; ++i) {
      weight.zero_points[place.index * zero_point_bytes + i] =
          std::to_integer<std::uint8_t>(packed[place.zero_point + i]);
    }
  });
}

}  // namespace needlefish::cuda
