// Private operators that make and read portable weights. Every tensor here is in host memory.
#include "core/bit_packing.h"
#include "core/checks.h"
#include "core/errors.h"
#include "needlefish/prune.h"
#include "needlefish/quantize.h"
#include "torch/fields.h"

namespace needlefish::binding {
namespace {

MatrixView matrix_of(std::string_view operation, std::string_view name, const Tensor& tensor) {
  require(tensor.dim() == 2, operation, ": ", name, " must be [N, K], got shape ", ShapeOf{tensor});
  return {.data = tensor.const_data_ptr(),
          .type = float_type(operation, name, tensor.scalar_type()),
          .rows = tensor.size(0),
          .columns = tensor.size(1),
          .row_stride = tensor.stride(0),
          .column_stride = tensor.stride(1)};
}

// The message, field and rule of this thread's last refusal. All are empty if it has had none.
std::tuple<std::string, std::string, std::string> describe_last_refusal() {
  const auto& refusal = last_refusal();
  if (!refusal) return {};
  return {refusal->what(), std::string(refusal->field.name), std::string(refusal->rule())};
}

void validate_weight(const QuantizedView& weight) { validate(weight, torch_threads); }

// `keep` is a mask or scores.
Tensor prune(const Tensor& weight, const Tensor& keep) {
  const MatrixView view = matrix_of("quantize", "weight", weight);
  require(keep.sizes().equals(weight.sizes()), "quantize: keep must have the weight's shape, ",
          ShapeOf{weight}, ", got ", ShapeOf{keep});
  Tensor out = allocate(weight.sizes(), weight.scalar_type());
  if (keep.scalar_type() == ScalarType::Bool) {
    require(keep.is_contiguous(), "quantize: a mask must be contiguous, got a view");
    prune_by_mask(view, elements<const bool>(keep), elements<std::byte>(out), torch_threads);
  } else {
    prune_by_score(view, matrix_of("quantize", "keep, if not bool,", keep),
                   elements<std::byte>(out), torch_threads);
  }
  return out;
}

Fields quantize_weight(const Tensor& weight, const Text& scheme) {
  const MatrixView view = matrix_of("quantize", "weight", weight);
  const WeightInfo info = quantized_info(view, Scheme::parse(scheme));
  Fields fields = allocate_fields(info);
  quantize(view, info.scheme, buffers_of(fields), torch_threads);
  return fields;
}

Tensor dequantize_weight(const QuantizedView& weight, ScalarType dtype) {
  const FloatType type = float_type("dequantize", "dtype", dtype);
  Tensor out = allocate({weight.info.n, weight.info.k}, dtype);
  dequantize(weight, type, elements<std::byte>(out), torch_threads);
  return out;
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

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_last_refusal() -> (str, str, str)");
  define(library, "_validate(", kFieldArguments, ") -> ()");
  library.def("_prune(Tensor weight, Tensor keep) -> Tensor");
  define(library, "_quantize(Tensor weight, str scheme) -> ", kFieldResults);
  define(library, "_dequantize(", kFieldArguments, ", ScalarType dtype) -> Tensor");
  library.def("_pack_bits(str scheme, Tensor codes) -> Tensor");
  library.def("_unpack_bits(str scheme, Tensor bits, int columns) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_last_refusal", TORCH_BOX(&describe_last_refusal));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_validate", TORCH_BOX(kWithFields<validate_weight>));
  library.impl("_prune", TORCH_BOX(&prune));
  library.impl("_quantize", TORCH_BOX(&quantize_weight));
  library.impl("_dequantize", TORCH_BOX(kWithFields<dequantize_weight>));
  library.impl("_pack_bits", TORCH_BOX(&pack_code_bits));
  library.impl("_unpack_bits", TORCH_BOX(&unpack_code_bits));
}

}  // namespace needlefish::binding
