// Private operators between a checkpoint's tensors and weights. Every tensor here is in host
// memory.
#include "torch/formats.h"

#include <vector>

#include "core/checks.h"
#include "core/errors.h"
#include "core/names.h"
#include "formats/stored_codes.h"
#include "needlefish/experts.h"
#include "needlefish/packed_weight.h"
#include "needlefish/sparse_formats.h"
#include "torch/fields.h"

namespace needlefish::binding {
namespace {

using std::int64_t;

// The rows and columns of the codes, the scales and the zero points.
std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t> shapes_of(
    const Text& format, bool ten_codes_a_word, bool byte_zero_points, const Text& scheme, int64_t n,
    int64_t k, ScalarType scale_type, bool has_group_index, bool has_channel_scales) {
  const auto shapes = stored_shapes(
      {format_named(format), ten_codes_a_word, byte_zero_points},
      info_of("stored_shapes", scheme, n, k, scale_type, has_group_index, has_channel_scales));
  return {shapes.codes.rows,     shapes.codes.columns,    shapes.scales.rows,
          shapes.scales.columns, shapes.zero_points.rows, shapes.zero_points.columns};
}

// What pack would allocate, if act-order keeps the groups' sizes, as its writers do.
int64_t planned_bytes(const Text& scheme, int64_t n, int64_t k, ScalarType scale_type,
                      bool has_group_index, bool has_channel_scales, const Text& family,
                      int64_t experts) {
  const WeightInfo info =
      info_of("pack", scheme, n, k, scale_type, has_group_index, has_channel_scales);
  std::vector<std::int32_t> group_index(has_group_index ? k : 0);
  for (int64_t i = 0; i < std::ssize(group_index); ++i) {
    group_index[i] = static_cast<std::int32_t>((k - 1 - i) / columns_per_group(info));
  }
  const PackedLayout layout = plan_layout(info, group_index, parse_device_family("pack", family));
  return static_cast<int64_t>(experts == 0 ? packed_bytes(layout)
                                           : experts * expert_stride(layout));
}

Fields decode_weight(const Text& format, bool ten_codes_a_word, bool byte_zero_points,
                     const Text& scheme, int64_t n, int64_t k, const Tensor& codes,
                     const Tensor& scales, const OptionalTensor& zero_points,
                     const OptionalTensor& group_index, const OptionalTensor& channel_scales,
                     const OptionalTensor& input_scale, const OptionalTensor& input_zero_point,
                     bool skips_codes) {
  const StoredLayout layout{format_named(format), ten_codes_a_word, byte_zero_points};
  const WeightInfo info = info_of("decode", scheme, n, k, scales.scalar_type(),
                                  group_index.has_value(), channel_scales.has_value());
  const StoredView stored{stored_bytes(codes),           stored_bytes(scales),
                          stored_bytes(zero_points),     stored_bytes(group_index),
                          stored_bytes(channel_scales),  stored_bytes(input_scale),
                          stored_bytes(input_zero_point)};
  Fields fields = allocate_fields(info, skips_codes);
  const auto decoder = skips_codes ? formats::decode_all_but_codes : decode;
  decoder(layout, info, stored, buffers_of(fields), torch_threads);
  return fields;
}

Fields decode_marlin(const Text& scheme, int64_t n, int64_t k, const Tensor& codes,
                     const Tensor& meta, const Tensor& scales) {
  const WeightInfo info = info_of("decode", scheme, n, k, scales.scalar_type(),
                                  /*has_group_index=*/false, /*has_channel_scales=*/false);
  Fields fields = allocate_fields(info);
  decode_marlin_24(info, {stored_bytes(codes), stored_bytes(meta), stored_bytes(scales)},
                   buffers_of(fields), torch_threads);
  return fields;
}

Tensor expand(const Tensor& kept, const Tensor& bitmask) {
  require(kept.dim() == 2, "decode: the kept values must be [N, K / 2], got ", ShapeOf{kept});
  Tensor out = allocate({kept.size(0), 2 * kept.size(1)}, kept.scalar_type());
  expand_bitmask(out.size(0), out.size(1), stored_bytes(kept), stored_bytes(bitmask),
                 elements<std::byte>(out), torch_threads);
  return out;
}

// The stored arrays, as matrices. Those that are not stored are empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> encode_weight(
    const QuantizedView& weight, const Text& format) {
  const StoredLayout layout{format_named(format)};
  const auto shapes = stored_shapes(layout, weight.info);
  const auto floats = [](const StoredShape& shape, ScalarType type) {
    return allocate({shape.rows, shape.columns}, type);
  };
  const auto integers = [](const StoredShape& shape) {
    return allocate({shape.rows, shape.columns},
                    shape.element_bytes == 4 ? ScalarType::Int : ScalarType::Char);
  };
  const Stored<Tensor> out{integers(shapes.codes),
                           floats(shapes.scales, scalar_type_of(weight.info.scale_type)),
                           integers(shapes.zero_points),
                           integers(shapes.group_index),
                           floats(shapes.channel_scales, ScalarType::Float),
                           floats(shapes.input_scale, ScalarType::Float),
                           integers(shapes.input_zero_point)};
  encode(layout, weight,
         {elements<std::byte>(out.codes), elements<std::byte>(out.scales),
          elements<std::byte>(out.zero_points), elements<std::byte>(out.group_index),
          elements<std::byte>(out.channel_scales), elements<std::byte>(out.input_scale),
          elements<std::byte>(out.input_zero_point)},
         torch_threads);
  return {out.codes,          out.scales,      out.zero_points,     out.group_index,
          out.channel_scales, out.input_scale, out.input_zero_point};
}

}  // namespace

Format format_named(std::string_view name) {
  if (name == "gptq") return Format::kGptq;
  if (name == "gptq_v2") return Format::kGptqV2;
  if (name == "awq") return Format::kAwq;
  if (name == "words") return Format::kWords;
  if (name == "qqq") return Format::kQqq;
  require(name == "bytes", "the format must be gptq, gptq_v2, awq, words, bytes or qqq, got ",
          Quoted{name});
  return Format::kBytes;
}

std::span<const std::byte> stored_bytes(const OptionalTensor& tensor) {
  if (tensor) {
    require(tensor->is_cpu() && tensor->is_contiguous(),
            "decode: tensors must be contiguous in host memory, got a view or a tensor on ",
            DeviceOf{*tensor});
  }
  return elements<const std::byte>(tensor);
}

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kLayout = "str format, bool ten_codes_a_word, bool byte_zero_points";
  constexpr std::string_view kOutline =
      "str scheme, int n, int k, ScalarType scale_type, bool has_group_index, "
      "bool has_channel_scales";
  constexpr std::string_view kStored =
      "Tensor codes, Tensor scales, Tensor? zero_points, Tensor? group_index, "
      "Tensor? channel_scales, Tensor? input_scale, Tensor? input_zero_point";
  define(library, "_stored_shapes(", kLayout, ", ", kOutline,
         ") -> (int, int, int, int, int, int)");
  define(library, "_planned_bytes(", kOutline, ", str family, int experts) -> int");
  define(library, "_decode(", kLayout, ", str scheme, int n, int k, ", kStored,
         ", bool skips_codes=False) -> ", kFieldResults);
  define(
      library,
      "_decode_marlin_24(str scheme, int n, int k, Tensor codes, Tensor meta, Tensor scales) -> ",
      kFieldResults);
  library.def("_expand_bitmask(Tensor kept, Tensor bitmask) -> Tensor");
  define(library, "_encode(", kFieldArguments,
         ", str format) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_stored_shapes", TORCH_BOX(&shapes_of));
  library.impl("_planned_bytes", TORCH_BOX(&planned_bytes));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_decode", TORCH_BOX(&decode_weight));
  library.impl("_decode_marlin_24", TORCH_BOX(&decode_marlin));
  library.impl("_expand_bitmask", TORCH_BOX(&expand));
  library.impl("_encode", TORCH_BOX(kWithFields<encode_weight>));
}

}  // namespace needlefish::binding
