#include "cuda/foreign.h"

#include <algorithm>

#include "core/errors.h"
#include "core/scales.h"
#include "cuda/launch/launcher.h"
#include "cuda/pack/sections.h"

namespace needlefish::cuda {
namespace {

using layout::ceil_div;
using layout::Element;
using layout::kRecordInputs;
using layout::Plane;

// This check keeps the kernels within the arrays. Callers give users the more helpful errors.
const layout::u8* checked(std::string_view name, ForeignCall::Bytes array, std::int64_t bytes) {
  require(std::ssize(array) == bytes && rows_are_aligned(array.data(), 0, 16), "linear: the ", name,
          " must be ", bytes, " aligned bytes, got ", array.size());
  return bytes > 0 ? reinterpret_cast<const layout::u8*>(array.data()) : nullptr;
}

std::int64_t groups_of(const ForeignCall& call) {
  return std::max<std::int64_t>(std::ssize(call.scales) / (2 * call.n), 1);
}

layout::Operands operands_of(const ForeignCall& call) {
  const Element y = element_of(scale_type_of(call.x.type));
  const bool is_quantized = x_bytes(call.code) == 1;
  layout::RecordFormat format{
      .code = call.code, .is_sparse = !call.metadata.empty(), .order = call.order};
  if (!call.zero_points.empty())
    format.zero_point = call.zero_points_are_floats ? y : Element::kUInt8;
  if (!call.scales.empty()) format.scale = y;
  if (!call.groups.empty()) {
    format.slots = 0;
  } else if (!call.scales.empty()) {
    const std::int64_t size = call.x.columns / groups_of(call);
    require(call.x.columns % groups_of(call) == 0 && fits_slots(size, format.is_sparse),
            "linear: groups that fit no slots must be listed, got groups of ", size);
    format.slots = static_cast<int>(ceil_div<std::int64_t>(kRecordInputs, size));
  }
  return {
      .x = is_quantized ? traits_of(call.code).x : y,
      .format = format,
      .token_parameters =
          is_quantized ? layout::TokenParameters::kScale : layout::TokenParameters::kNone,
      .y = y,
      .y_alignment = alignment_of_rows(call.y, transposes_output(format) ? call.x.rows : call.n)};
}

layout::ForeignWeight weight_of(const ForeignCall& call, layout::RecordFormat format) {
  const std::int64_t k = call.x.columns;
  const std::int64_t records = ceil_div<std::int64_t>(k, kRecordInputs);
  const std::int64_t groups = groups_of(call);
  layout::ForeignWeight weight{.group_records =
                                   static_cast<int>(std::max<std::int64_t>(records / groups, 1))};
  const auto set = [&](Plane plane, std::string_view name, ForeignCall::Bytes array,
                       std::int64_t rows, std::int64_t row_bytes) {
    weight[plane] = {checked(name, array, rows * row_bytes), static_cast<int>(rows),
                     static_cast<int>(row_bytes)};
  };
  const auto across_strips = [&](Plane plane) {
    return ceil_div<std::int64_t>(call.n, layout::kStripChannels) * box_of(format, plane).row_bytes;
  };
  const layout::Box codes = box_of(format, Plane::kCodes);
  const bool is_marlin = format.order == layout::Order::kMarlin;
  const int k_step = is_marlin ? kRecordInputs / codes.rows : 32;
  require(k % k_step == 0 && (!is_marlin || call.n % layout::kStripChannels == 0),
          "linear: a foreign weight must be whole blocks of its layout, got ", call.n, " x ", k);
  if (is_marlin) {
    set(Plane::kCodes, "codes", call.codes, k / k_step, across_strips(Plane::kCodes));
  } else {
    set(Plane::kCodes, "codes", call.codes, call.n, k / 2);
  }
  if (format.is_sparse) {
    set(Plane::kMetadata, "metadata", call.metadata, is_marlin ? k / k_step : records,
        across_strips(Plane::kMetadata));
  }
  set(Plane::kScales, "scales", call.scales, groups, across_strips(Plane::kScales));
  set(Plane::kZeroPoints, "zero points", call.zero_points, groups,
      across_strips(Plane::kZeroPoints));
  if (looks_up_groups(format)) set(Plane::kGroups, "groups", call.groups, 1, 4 * k);
  return weight;
}

}  // namespace

bool fits_slots(std::int64_t group_size, bool is_sparse) {
  const int tile_inputs = layout::marlin::kTileInputs * (is_sparse ? 2 : 1);
  return group_size >= tile_inputs &&
         (group_size % kRecordInputs == 0 || kRecordInputs % group_size == 0);
}

Product product_of(const ForeignCall& call) {
  const std::int64_t k = call.x.columns;
  const bool is_quantized = x_bytes(call.code) == 1;
  const std::int64_t most_inputs = is_quantized ? kMaxQuantizedInputs : kMaxDimension;
  require(call.n >= 1 && call.n <= kMaxDimension, "linear: N must be from 1 to ", kMaxDimension,
          ", got ", call.n);
  require(k >= 1 && k <= most_inputs, "linear: K must be from 1 to ", most_inputs, ", got ", k);
  const layout::Operands operands = operands_of(call);
  const std::int64_t channel_scale_bytes = is_quantized ? 4 : (call.scales.empty() ? 2 : 0);
  Product product{
      .operands = operands,
      .arguments = {.channel_scales = checked("channel scales", call.channel_scales,
                                              call.n * channel_scale_bytes),
                    .bias = reinterpret_cast<const layout::u16*>(
                        checked("bias", call.bias, call.bias.empty() ? 0 : 2 * call.n)),
                    .y = static_cast<layout::u16*>(call.y),
                    .m = static_cast<int>(call.x.rows),
                    .n = static_cast<int>(call.n),
                    .k = static_cast<int>(k),
                    .strip_records = static_cast<int>(ceil_div<std::int64_t>(k, kRecordInputs)),
                    .foreign = weight_of(call, operands.format)},
      .rows = rows_in_order(call.x),
      .quantizer = {.source = Element::kNone, .unpacks = call.x_is_packed}};
  product.rows.source_column = reinterpret_cast<const int*>(
      checked("source columns", call.source_columns, call.source_columns.empty() ? 0 : 4 * k));
  if (!call.source_columns.empty()) product.rows.absent = layout::kNanInEitherType;
  if (is_quantized) {
    product.given = {
        static_cast<const std::uint8_t*>(call.x.data),
        reinterpret_cast<const float*>(checked("scales of x", call.x_scales, 4 * call.x.rows))};
  }
  return product;
}

}  // namespace needlefish::cuda
