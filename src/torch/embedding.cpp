// The operator that looks rows up in a packed weight.
#include <vector>

#include "api/checks.h"
#include "api/run.h"
#include "core/errors.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {
namespace {

// `k` repeats what the layout says, so that tracing can know y's shape without reading a layout.
Tensor embedding_operator(const Tensor& indices, const Tensor& packed, const Text& layout,
                          std::int64_t k, ScalarType dtype) {
  constexpr std::string_view kOperation = "embedding";
  BoundRows rows(kOperation, indices);
  EmbeddingCall call{.weight = rows.weight(packed, layout),
                     .type = float_type(kOperation, "dtype", dtype)};
  require(k == call.weight.layout.info.k, kOperation,
          ": k must be the weight's K = ", call.weight.layout.info.k, ", got ", k);
  call.indices = {
      rows.array<std::int64_t>("the indices", indices, ScalarType::Long, "[...]", indices.sizes()),
      static_cast<std::size_t>(indices.numel())};
  std::vector<std::int64_t> sizes = indices.sizes().vec();
  sizes.push_back(k);
  Tensor y = allocate(sizes, dtype, indices.device());
  call.y = y.mutable_data_ptr();
  run(call, rows.context());
  return y;
}

void check_embedding_operator(const Text& layout) {
  check_embedding("embedding", PackedLayout::parse(layout));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def(
      "embedding(Tensor indices, Tensor packed, str layout, int k, ScalarType dtype) -> Tensor");
  library.def("_check_embedding(str layout) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_check_embedding", TORCH_BOX(&check_embedding_operator));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("embedding", TORCH_BOX(&embedding_operator));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("embedding", TORCH_BOX(&embedding_operator));
}

}  // namespace needlefish::binding
