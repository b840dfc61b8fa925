// The schemas of the private operators that cuda/ implements. Every build declares them, so Python
// is the same in all. In a build without CUDA, without_cuda.cpp implements them instead.
#include <string_view>

#include "torch/arguments.h"

namespace needlefish::binding {

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  // configurations.cpp
  library.def("_configurations(str layout, int device, bool fast_accum=False) -> str[]");
  library.def("_grouped_configurations(str layout, int device, bool fast_accum=False) -> str[]");
  library.def("_chosen_configuration(str layout, int m, int device, bool fast_accum=False) -> str");
  library.def(
      "_precompile(str layout, ScalarType x_type, str configuration, int device, bool "
      "fast_accum=False) -> ()");
  library.def(
      "_possible_kernels(str scheme, int n, int k, ScalarType scale_type, bool has_group_index, "
      "ScalarType x_type, str? activation, bool fast_accum, int device, str? architecture, "
      "bool is_experts=False, bool has_norm=False, bool has_residual=False) -> (str[], str[], "
      "str[])");
  library.def(
      "_kernels_of_layout(str layout, ScalarType x_type, str? activation, int device, "
      "str? architecture, bool is_experts) -> (str[], str[], str[])");
  library.def(
      "_chosen_kernels(str layout, ScalarType x_type, str? activation, int device, "
      "int most_rows) -> (str[], str[], str[])");
  library.def("_folding_share(Tensor packed, str layout) -> float");
  library.def("_compile_into_cache(str entry, str text, str target) -> bool");

  // diagnostics.cpp
  library.def("_describe_nvrtc() -> (str, str)");
  library.def("_describe_driver() -> (str, int)");
  library.def("_describe_gpu(int device) -> str");
  library.def("_cache_directory() -> str");
  library.def("_clear_cache() -> int");

  // expand.cpp
  library.def("_expand(Tensor packed, str layout, ScalarType dtype) -> Tensor");

  // foreign.cpp
  constexpr std::string_view kProduct =
      "str form, Tensor x, int n, Tensor codes, Tensor? patterns, Tensor? scales, "
      "Tensor? zero_points, Tensor? channel_scales, Tensor? groups, Tensor? source_columns, "
      "Tensor? x_scales, Tensor? bias";
  define(library, "_foreign_linear_into(Tensor(a!) y, ", kProduct,
         ", str? configuration=None) -> ()");
  define(library, "_foreign_configurations(Tensor y, ", kProduct, ") -> str[]");
  library.def("_fits_slots(int group_size, bool is_sparse) -> bool");

  // streams.cpp
  library.def("_take_captured_addresses() -> int[]");
}

}  // namespace needlefish::binding
