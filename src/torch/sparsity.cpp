// Private operators that prune weights, and read 2:4 checkpoints. Every tensor is in host memory.
#include "core/checks.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "needlefish/prune.h"
#include "needlefish/sparse_formats.h"
#include "torch/weights.h"

namespace needlefish::binding {
namespace {

std::span<const std::byte> bytes_of(const Tensor& tensor) {
  require(tensor.is_contiguous(), "decode: tensors must be contiguous, got a view");
  return elements<const std::byte>(tensor);
}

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

Fields decode_marlin(const Text& scheme, std::int64_t n, std::int64_t k, const Tensor& codes,
                     const Tensor& meta, const Tensor& scales) {
  WeightInfo info{Scheme::parse(scheme),
                  scale_type_of(float_type("decode", "scales", scales.scalar_type())), n, k};
  check_dimension("decode", "K", k);
  info.groups = divide_up(k, columns_per_group(info));
  check_info("decode", info);
  Fields fields = allocate_fields(info);
  decode_marlin_24(info, {bytes_of(codes), bytes_of(meta), bytes_of(scales)}, buffers_of(fields),
                   torch_threads);
  return fields;
}

Tensor expand(const Tensor& kept, const Tensor& bitmask) {
  require(kept.dim() == 2, "decode: the kept values must be [N, K / 2], got ", ShapeOf{kept});
  Tensor out = allocate({kept.size(0), 2 * kept.size(1)}, kept.scalar_type());
  expand_bitmask(out.size(0), out.size(1), bytes_of(kept), bytes_of(bitmask),
                 elements<std::byte>(out), torch_threads);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_prune(Tensor weight, Tensor keep) -> Tensor");
  library.def(concatenate("_decode_marlin_24(str scheme, int n, int k, Tensor codes, Tensor meta, "
                          "Tensor scales) -> ",
                          kFieldResults)
                  .c_str());
  library.def("_expand_bitmask(Tensor kept, Tensor bitmask) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_prune", TORCH_BOX(&prune));
  library.impl("_decode_marlin_24", TORCH_BOX(&decode_marlin));
  library.impl("_expand_bitmask", TORCH_BOX(&expand));
}

}  // namespace needlefish::binding
