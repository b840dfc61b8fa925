#include "torch/fields.h"

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"

namespace needlefish::binding {
namespace {

constexpr std::string_view kWeight = "QuantizedWeight";

ScaleType scale_type_for(std::string_view operation, const Scheme& scheme, ScalarType given) {
  if (const std::optional fixed = fixed_scale_type(scheme)) return *fixed;
  return scale_type_of(float_type(operation, "scales", given));
}

ScalarType code_type(const WeightInfo& info) {
  return info.scheme == kUnquantized ? scalar_type_of(info.scale_type) : ScalarType::Byte;
}

ScalarType zero_point_type(const WeightInfo& info) {
  return has_float_zero_points(info.scheme) ? scalar_type_of(info.scale_type) : ScalarType::Byte;
}

ChannelScales use_of(const OptionalTensor& channel_scales, bool divide) {
  if (channel_scales) return divide ? ChannelScales::kDivide : ChannelScales::kMultiply;
  require(!divide, kWeight, ": channel_scales_divide needs channel_scales, got None");
  return ChannelScales::kNone;
}

}  // namespace

ScalarType scalar_type_of(ScaleType type) {
  if (size_of(type) > 1) return scalar_type(float_type_of(type));
  return type == ScaleType::kFloat8E4M3 ? ScalarType::Float8_e4m3fn : ScalarType::Float8_e8m0fnu;
}

void check_array(std::string_view operation, std::string_view name, const Tensor& tensor,
                 ScalarType type, std::int64_t dimensions) {
  require(tensor.scalar_type() == type, operation, ": ", name, " must be ", TypeName{type},
          ", got ", TypeName{tensor.scalar_type()});
  require(tensor.dim() == dimensions, operation, ": ", name, " must be ",
          dimensions == 1 ? "a vector" : "a matrix", ", got shape ", ShapeOf{tensor});
  require(tensor.is_cpu() && tensor.is_contiguous(), operation, ": ", name,
          " must be contiguous in host memory, got a view or a tensor on ", DeviceOf{tensor});
}

WeightInfo info_of(std::string_view operation, const Text& scheme, std::int64_t n, std::int64_t k,
                   ScalarType scale_type, bool has_group_index, bool has_channel_scales) {
  WeightInfo info{
      .scheme = Scheme::parse(scheme), .n = n, .k = k, .has_group_index = has_group_index};
  if (has_channel_scales) {
    info.channel_scales = info.scheme == kNvfp4 ? ChannelScales::kDivide : ChannelScales::kMultiply;
  }
  info.scale_type = scale_type_for(operation, info.scheme, scale_type);
  check_dimension(operation, "K", k);
  info.groups = divide_up(k, columns_per_group(info));
  check_info(operation, info);
  return info;
}

QuantizedView view_of(const Text& scheme, const Tensor& codes, const Tensor& scales,
                      const OptionalTensor& zero_points, const OptionalTensor& group_index,
                      const OptionalTensor& channel_scales, bool channel_scales_divide,
                      const OptionalTensor& input_scale, const OptionalTensor& input_zero_point) {
  WeightInfo info{.scheme = Scheme::parse(scheme),
                  .has_group_index = group_index.has_value(),
                  .channel_scales = use_of(channel_scales, channel_scales_divide)};
  info.scale_type = scale_type_for(kWeight, info.scheme, scales.scalar_type());
  check_array(kWeight, "codes", codes, code_type(info), 2);
  check_array(kWeight, "scales", scales, scalar_type_of(info.scale_type), 2);
  info.n = codes.size(0) == 0 ? scales.size(0) : codes.size(0);
  info.k = codes.size(1);
  info.groups = scales.size(1);
  require(scales.size(0) == info.n, kWeight, ": scales must be [N, G] with N = ", info.n, ", got ",
          ShapeOf{scales});
  if (zero_points) {
    check_array(kWeight, "zero_points", *zero_points, zero_point_type(info), 2);
    require(zero_points->sizes().equals(scales.sizes()), kWeight,
            ": zero_points must have the shape of scales, ", ShapeOf{scales}, ", got ",
            ShapeOf{*zero_points});
  }
  if (group_index) check_array(kWeight, "group_index", *group_index, ScalarType::Int, 1);
  if (channel_scales) check_array(kWeight, "channel_scales", *channel_scales, ScalarType::Float, 1);
  if (input_scale) check_array(kWeight, "input_scale", *input_scale, ScalarType::Float, 1);
  if (input_zero_point) {
    check_array(kWeight, "input_zero_point", *input_zero_point, ScalarType::Int, 1);
  }
  validate(info);
  return {info,
          elements<const std::uint8_t>(codes),
          elements<const std::byte>(scales),
          elements<const std::uint8_t>(zero_points),
          elements<const std::int32_t>(group_index),
          elements<const float>(channel_scales),
          elements<const float>(input_scale),
          elements<const std::int32_t>(input_zero_point)};
}

Fields allocate_fields(const WeightInfo& info, bool skips_codes) {
  const auto allocate_if = [](bool present, Sizes sizes, ScalarType type) {
    return present ? OptionalTensor(allocate(sizes, type)) : std::nullopt;
  };
  return {to_string(info.scheme),
          allocate({skips_codes ? 0 : info.n, info.k}, code_type(info)),
          allocate({info.n, info.groups}, scalar_type_of(info.scale_type)),
          allocate_if(info.scheme.zero_points != ZeroPoints::kNone, {info.n, info.groups},
                      zero_point_type(info)),
          allocate_if(info.has_group_index, {info.k}, ScalarType::Int),
          allocate_if(info.channel_scales != ChannelScales::kNone, {info.n}, ScalarType::Float),
          info.channel_scales == ChannelScales::kDivide,
          allocate_if(info.scheme.static_activations, {1}, ScalarType::Float),
          allocate_if(has_input_zero_point(info.scheme), {1}, ScalarType::Int)};
}

QuantizedBuffers buffers_of(const Fields& fields) {
  const auto& [scheme, codes, scales, zero_points, group_index, channel_scales, divide, input_scale,
               input_zero_point] = fields;
  return {elements<std::uint8_t>(codes),           elements<std::byte>(scales),
          elements<std::uint8_t>(zero_points),     elements<std::int32_t>(group_index),
          elements<float>(channel_scales),         elements<float>(input_scale),
          elements<std::int32_t>(input_zero_point)};
}

}  // namespace needlefish::binding
