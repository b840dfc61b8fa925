// The private operator that gives a backward pass its dense weight.
#include "cuda/expand.h"

#include "api/checks.h"
#include "core/errors.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {
namespace {

// Returns [N, K], or [E, N, K] for the bytes of experts.
Tensor expand(const Tensor& packed, const Text& layout, ScalarType dtype) {
  const BoundRows bound("expand", packed);
  const bool is_experts = packed.dim() == 2;
  const std::int64_t count = is_experts ? packed.size(0) : 1;
  check_expert_count("expand", count);
  const PackedView first =
      is_experts ? bound.experts("weight", packed, layout)[0] : bound.weight(packed, layout);
  check_packed("expand", first);
  require(first.layout.family == DeviceFamily::kCuda,
          "expand: the weight must be packed for cuda, got one packed for ", first.layout.family);
  const WeightInfo& info = first.layout.info;
  Tensor weight = is_experts ? allocate({count, info.n, info.k}, dtype, packed.device())
                             : allocate({info.n, info.k}, dtype, packed.device());
  cuda::expand(first, count, float_type("expand", "dtype", dtype), weight.mutable_data_ptr(),
               bound.context());
  return weight;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("_expand", TORCH_BOX(&expand));
}

}  // namespace needlefish::binding
