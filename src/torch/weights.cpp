// Private operators that make and convert weights. Every tensor here is in host memory.
#include "torch/weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "api/checks.h"
#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "needlefish/bit_packing.h"
#include "needlefish/experts.h"
#include "needlefish/packed_weight.h"
#include "needlefish/quantize.h"

namespace needlefish::binding {
namespace {

constexpr std::string_view kWeight = "QuantizedWeight";

void check_array(std::string_view operation, std::string_view name, const Tensor& tensor,
                 ScalarType type, std::int64_t dimensions) {
  require(tensor.scalar_type() == type, operation, ": ", name, " must be ", TypeName{type},
          ", got ", TypeName{tensor.scalar_type()});
  require(tensor.dim() == dimensions, operation, ": ", name, " must be ",
          dimensions == 1 ? "a vector" : "a matrix", ", got shape ", ShapeOf{tensor});
  require(tensor.is_cpu() && tensor.is_contiguous(), operation, ": ", name,
          " must be contiguous in host memory, got a view or a tensor on ", DeviceOf{tensor});
}

ScalarType scalar_type_of(ScaleType type) {
  if (size_of(type) > 1) return scalar_type(float_type_of(type));
  return type == ScaleType::kFloat8E4M3 ? ScalarType::Float8_e4m3fn : ScalarType::Float8_e8m0fnu;
}

ScalarType code_type(const WeightInfo& info) {
  return info.scheme == kUnquantized ? scalar_type_of(info.scale_type) : ScalarType::Byte;
}

ScalarType zero_point_type(const WeightInfo& info) {
  const bool floats = info.scheme.zero_points == ZeroPoints::kFloat;
  return floats ? scalar_type_of(info.scale_type) : ScalarType::Byte;
}

ChannelScales use_of(const OptionalTensor& channel_scales, bool divide) {
  if (channel_scales) return divide ? ChannelScales::kDivide : ChannelScales::kMultiply;
  require(!divide, kWeight, ": channel_scales_divide needs channel_scales, got None");
  return ChannelScales::kNone;
}

// As Python's SchemeFacts, with the type by name.
std::tuple<std::int64_t, std::int64_t, std::string, std::string, bool, bool, bool, bool>
describe_scheme(const Text& text) {
  const Scheme scheme = Scheme::parse(text);
  std::string zero_points = "none";
  if (scheme.zero_points == ZeroPoints::kInteger) zero_points = "integer";
  if (scheme.zero_points == ZeroPoints::kFloat) zero_points = "float";
  const bool fp4 = scheme.weight == WeightElement::kFp4;
  return {scheme.group_size,
          zero_code(scheme.weight),
          zero_points,
          std::string(fp4 ? to_string(fp4_scale_type(scheme)) : ""),
          scheme.static_activations,
          has_input_zero_point(scheme),
          scheme.sparsity != Sparsity::kNone,
          takes_group_index(scheme)};
}

void validate_weight(const Text& scheme, const Tensor& codes, const Tensor& scales,
                     const OptionalTensor& zero_points, const OptionalTensor& group_index,
                     const OptionalTensor& channel_scales, bool divide,
                     const OptionalTensor& input_scale, const OptionalTensor& input_zero_point) {
  validate(view_of(scheme, codes, scales, zero_points, group_index, channel_scales, divide,
                   input_scale, input_zero_point),
           torch_threads);
}

Fields quantize_weight(const Tensor& weight, const Text& scheme) {
  const MatrixView view = matrix_of("quantize", "weight", weight);
  const WeightInfo info = quantized_info(view, Scheme::parse(scheme));
  Fields fields = allocate_fields(info);
  quantize(view, info.scheme, buffers_of(fields), torch_threads);
  return fields;
}

Tensor dequantize_weight(const Text& scheme, const Tensor& codes, const Tensor& scales,
                         const OptionalTensor& zero_points, const OptionalTensor& group_index,
                         const OptionalTensor& channel_scales, bool divide,
                         const OptionalTensor& input_scale, const OptionalTensor& input_zero_point,
                         ScalarType dtype) {
  const QuantizedView weight = view_of(scheme, codes, scales, zero_points, group_index,
                                       channel_scales, divide, input_scale, input_zero_point);
  const FloatType type = float_type("dequantize", "dtype", dtype);
  Tensor out = allocate(codes.sizes(), dtype);
  dequantize(weight, type, elements<std::byte>(out), torch_threads);
  return out;
}

// Reading a weight for one row misses the TLB at every small page. This is only advice, so failure
// changes nothing.
void ask_for_huge_pages([[maybe_unused]] std::span<std::byte> bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{1} << 21;
  void* first = bytes.data();
  std::size_t size = bytes.size();
  if (std::align(kHugePage, kHugePage, first, size) != nullptr) {
    madvise(first, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

DeviceFamily family_named(const Text& name) {
  require(name == "cpu" || name == "cuda", "pack: device must be cpu or cuda, got ", Quoted{name});
  return name == "cpu" ? DeviceFamily::kCpu : DeviceFamily::kCuda;
}

Tensor allocate_packed(Sizes sizes, DeviceFamily family) {
  Tensor packed = allocate(sizes, ScalarType::Byte);
  if (family == DeviceFamily::kCpu) ask_for_huge_pages(elements<std::byte>(packed));
  return packed;
}

std::int64_t size_of_layout(const Text& layout) {
  return static_cast<std::int64_t>(packed_bytes(PackedLayout::parse(layout)));
}

// The bytes, still on the host, and their layout.
std::tuple<Tensor, std::string> pack_weight(const Text& scheme, const Tensor& codes,
                                            const Tensor& scales, const OptionalTensor& zero_points,
                                            const OptionalTensor& group_index,
                                            const OptionalTensor& channel_scales, bool divide,
                                            const OptionalTensor& input_scale,
                                            const OptionalTensor& input_zero_point,
                                            const Text& family_name) {
  const DeviceFamily family = family_named(family_name);
  const QuantizedView weight = view_of(scheme, codes, scales, zero_points, group_index,
                                       channel_scales, divide, input_scale, input_zero_point);
  const PackedLayout layout = plan_layout(weight.info, weight.group_index, family);
  const Tensor packed = allocate_packed({static_cast<std::int64_t>(packed_bytes(layout))}, family);
  pack(weight, layout, elements<std::byte>(packed), torch_threads);
  return {packed, to_string(layout)};
}

// Room for `count` experts like this one, and their layout. `group_indices` is [count, K].
std::tuple<Tensor, std::string> plan_experts(
    const Text& scheme, const Tensor& codes, const Tensor& scales,
    const OptionalTensor& zero_points, const OptionalTensor& group_index,
    const OptionalTensor& channel_scales, bool divide, const OptionalTensor& input_scale,
    const OptionalTensor& input_zero_point, std::int64_t count, const OptionalTensor& group_indices,
    const Text& family) {
  check_expert_count("pack", count);
  std::vector experts(count, view_of(scheme, codes, scales, zero_points, group_index,
                                     channel_scales, divide, input_scale, input_zero_point));
  if (group_indices) {
    check_array("pack", "group_indices", *group_indices, ScalarType::Int, 2);
    require(group_indices->size(0) == count, "pack: group_indices must have ", count, " rows, got ",
            ShapeOf{*group_indices});
    const std::int64_t k = group_indices->size(1);
    for (std::int64_t index = 0; index < count; ++index) {
      experts[index].group_index =
          elements<const std::int32_t>(*group_indices).subspan(index * k, k);
    }
  }
  const PackedLayout layout = plan_layout(experts, family_named(family));
  return {allocate_packed({count, static_cast<std::int64_t>(expert_stride(layout))}, layout.family),
          to_string(layout)};
}

void pack_expert(const Tensor& packed, const Text& layout_text, const Text& scheme,
                 const Tensor& codes, const Tensor& scales, const OptionalTensor& zero_points,
                 const OptionalTensor& group_index, const OptionalTensor& channel_scales,
                 bool divide, const OptionalTensor& input_scale,
                 const OptionalTensor& input_zero_point) {
  check_array("pack", "the packed bytes", packed, ScalarType::Byte, 1);
  const PackedLayout layout = PackedLayout::parse(layout_text);
  const std::span bytes = elements<std::byte>(packed);
  const std::size_t size = std::min(packed_bytes(layout), bytes.size());
  pack(view_of(scheme, codes, scales, zero_points, group_index, channel_scales, divide, input_scale,
               input_zero_point),
       layout, bytes.first(size), torch_threads);
  std::ranges::fill(bytes.subspan(size), std::byte{0});
}

Fields unpack_weight(const Tensor& packed, const Text& layout) {
  check_array("unpack", "the packed bytes", packed, ScalarType::Byte, 1);
  const PackedView view{PackedLayout::parse(layout), elements<const std::byte>(packed)};
  check_packed("unpack", view);  // Before the layout decides how much to allocate.
  Fields fields = allocate_fields(view.layout.info);
  unpack(view, buffers_of(fields), torch_threads);
  return fields;
}

Tensor pack_code_bits(const Text& scheme, const Tensor& codes) {
  check_array("pack_bits", "codes", codes, ScalarType::Byte, 2);
  const WeightElement element = Scheme::parse(scheme).weight;
  const std::int64_t columns = codes.size(1);
  Tensor bits = allocate({codes.size(0), bit_packed_row_bytes(element, columns)}, ScalarType::Byte);
  pack_bits(element, columns, elements<const std::uint8_t>(codes), elements<std::uint8_t>(bits),
            torch_threads);
  return bits;
}

Tensor unpack_code_bits(const Text& scheme, const Tensor& bits, std::int64_t columns) {
  check_array("unpack_bits", "the bits", bits, ScalarType::Byte, 2);
  const WeightElement element = Scheme::parse(scheme).weight;
  const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
  require(bits.size(1) == row_bytes, "unpack_bits: rows of ", columns, " codes must have ",
          row_bytes, " bytes, got shape ", ShapeOf{bits});
  Tensor codes = allocate({bits.size(0), columns}, ScalarType::Byte);
  unpack_bits(element, columns, elements<const std::uint8_t>(bits), elements<std::uint8_t>(codes),
              torch_threads);
  return codes;
}

}  // namespace

MatrixView matrix_of(std::string_view operation, std::string_view name, const Tensor& tensor) {
  require(tensor.dim() == 2, operation, ": ", name, " must be [N, K], got shape ", ShapeOf{tensor});
  return {.data = tensor.const_data_ptr(),
          .type = float_type(operation, name, tensor.scalar_type()),
          .rows = tensor.size(0),
          .columns = tensor.size(1),
          .row_stride = tensor.stride(0),
          .column_stride = tensor.stride(1)};
}

WeightInfo info_of(std::string_view operation, const Text& scheme, std::int64_t n, std::int64_t k,
                   ScalarType scale_type, bool has_group_index, bool has_channel_scales) {
  WeightInfo info{
      .scheme = Scheme::parse(scheme), .n = n, .k = k, .has_group_index = has_group_index};
  if (has_channel_scales) {
    info.channel_scales = info.scheme == kNvfp4 ? ChannelScales::kDivide : ChannelScales::kMultiply;
  }
  info.scale_type = info.scheme.weight == WeightElement::kFp4
                        ? fp4_scale_type(info.scheme)
                        : scale_type_of(float_type(operation, "scales", scale_type));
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
  info.scale_type = info.scheme.weight == WeightElement::kFp4
                        ? fp4_scale_type(info.scheme)
                        : scale_type_of(float_type(kWeight, "scales", scales.scalar_type()));
  check_array(kWeight, "codes", codes, code_type(info), 2);
  check_array(kWeight, "scales", scales, scalar_type_of(info.scale_type), 2);
  info.n = codes.size(0);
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

Fields allocate_fields(const WeightInfo& info) {
  const auto allocate_if = [](bool present, Sizes sizes, ScalarType type) {
    return present ? OptionalTensor(allocate(sizes, type)) : std::nullopt;
  };
  return {to_string(info.scheme),
          allocate({info.n, info.k}, code_type(info)),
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

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_describe_scheme(str scheme) -> (int, int, str, str, bool, bool, bool, bool)");
  library.def(concatenate("_validate(", kFieldArguments, ") -> ()").c_str());
  library.def(concatenate("_quantize(Tensor weight, str scheme) -> ", kFieldResults).c_str());
  library.def(
      concatenate("_dequantize(", kFieldArguments, ", ScalarType dtype) -> Tensor").c_str());
  library.def(concatenate("_pack(", kFieldArguments, ", str family) -> (Tensor, str)").c_str());
  library.def(concatenate("_plan_experts(", kFieldArguments,
                          ", int count, Tensor? group_indices, str family) -> (Tensor, str)")
                  .c_str());
  library.def(
      concatenate("_pack_expert(Tensor(a!) packed, str layout, ", kFieldArguments, ") -> ()")
          .c_str());
  library.def("_packed_bytes(str layout) -> int");
  library.def(concatenate("_unpack(Tensor packed, str layout) -> ", kFieldResults).c_str());
  library.def("_pack_bits(str scheme, Tensor codes) -> Tensor");
  library.def("_unpack_bits(str scheme, Tensor bits, int columns) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_scheme", TORCH_BOX(&describe_scheme));
  library.impl("_packed_bytes", TORCH_BOX(&size_of_layout));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_validate", TORCH_BOX(&validate_weight));
  library.impl("_quantize", TORCH_BOX(&quantize_weight));
  library.impl("_dequantize", TORCH_BOX(&dequantize_weight));
  library.impl("_pack", TORCH_BOX(&pack_weight));
  library.impl("_plan_experts", TORCH_BOX(&plan_experts));
  library.impl("_pack_expert", TORCH_BOX(&pack_expert));
  library.impl("_unpack", TORCH_BOX(&unpack_weight));
  library.impl("_pack_bits", TORCH_BOX(&pack_code_bits));
  library.impl("_unpack_bits", TORCH_BOX(&unpack_code_bits));
}

}  // namespace needlefish::binding
