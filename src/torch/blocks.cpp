// Private operators on the tensors of a GGUF file. Every tensor here is in host memory.
#include "formats/blocks.h"

#include <string>
#include <tuple>

#include "core/errors.h"
#include "core/names.h"
#include "torch/fields.h"
#include "torch/formats.h"

namespace needlefish::binding {
namespace {

// The scheme and the type of its scales, which are empty if no scheme holds this type.
std::tuple<std::string, std::string> describe_gguf_type(const Text& name) {
  const formats::GgufType* const type = formats::find_gguf_type(name);
  if (type == nullptr) return {};
  return {std::string(type->scheme), std::string(to_string(type->scale_type))};
}

// Returns every field but the codes, which are [0, K]. No value has been checked.
Fields decode_gguf_scales(const Text& name, std::int64_t n, std::int64_t k, const Tensor& blocks) {
  const formats::GgufType* const type = formats::find_gguf_type(name);
  require(type != nullptr, "decode: no scheme holds the GGUF type ", Quoted{name});
  Fields fields = allocate_fields(formats::gguf_info(*type, n, k), /*skips_codes=*/true);
  formats::read_gguf_scales(*type, n, k, stored_bytes(blocks), buffers_of(fields), torch_threads);
  return fields;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_describe_gguf_type(str name) -> (str, str)");
  define(library, "_decode_gguf_scales(str name, int n, int k, Tensor blocks) -> ", kFieldResults);
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_gguf_type", TORCH_BOX(&describe_gguf_type));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_decode_gguf_scales", TORCH_BOX(&decode_gguf_scales));
}

}  // namespace needlefish::binding
