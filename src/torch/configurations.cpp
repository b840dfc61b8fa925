// Private operators over the GPU's kernel configurations, for tests, diagnostics and warming.
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "api/checks.h"
#include "core/errors.h"
#include "core/names.h"
#include "cuda/backend.h"
#include "cuda/possible_kernels.h"
#include "cuda/runtime/kernel_cache.h"
#include "torch/arguments.h"
#include "torch/experts.h"
#include "torch/fields.h"
#include "torch/linear.h"

namespace needlefish::binding {
namespace {

PackedLayout gpu_layout(const Text& text) {
  const PackedLayout layout = PackedLayout::parse(text);
  require(layout.family == DeviceFamily::kCuda,
          "configurations: the weight must be packed for cuda, got ", layout.family);
  return layout;
}

std::vector<std::string> configurations(const Text& layout, std::int64_t device, bool fast_accum) {
  return cuda::configurations(gpu_layout(layout), static_cast<int>(device), fast_accum);
}

std::vector<std::string> grouped_configurations(const Text& layout, std::int64_t device,
                                                bool fast_accum) {
  return cuda::configurations(gpu_layout(layout), static_cast<int>(device), fast_accum,
                              /*is_grouped=*/true);
}

std::string chosen_configuration(const Text& layout, std::int64_t m, std::int64_t device,
                                 bool fast_accum) {
  require(m >= 1 && m <= kMaxRows, "configurations: M must be from 1 to ", kMaxRows, ", got ", m);
  const Context context{.device = static_cast<int>(device),
                        .batch_invariant = is_batch_invariant()};
  return cuda::chosen_configuration(gpu_layout(layout), m, context, fast_accum);
}

double folding_share(const Tensor& packed, const Text& text) {
  const PackedLayout layout = gpu_layout(text);
  require(packed.is_cpu() && packed.scalar_type() == ScalarType::Byte && packed.is_contiguous() &&
              std::cmp_equal(packed.numel(), packed_bytes(layout)),
          "folding_share: the packed bytes must be those of one weight, on the CPU");
  return cuda::folding_share({layout, elements<const std::byte>(packed)});
}

void precompile(const Text& layout, ScalarType x_type, const Text& configuration,
                std::int64_t device, bool fast_accum) {
  require(x_type == ScalarType::Half || x_type == ScalarType::BFloat16,
          "precompile: x must be float16 or bfloat16, got ", TypeName{x_type});
  cuda::precompile(gpu_layout(layout), float_type("precompile", "x", x_type), configuration,
                   static_cast<int>(device), fast_accum);
}

using Texts = std::vector<std::string>;

// Returns the fields of each KernelSource, for Python's Outline. `architecture` stands in for
// `device`.
std::tuple<Texts, Texts, Texts> possible_kernels(
    const Text& scheme, std::int64_t n, std::int64_t k, ScalarType scale_type, bool has_group_index,
    ScalarType x_type, const std::optional<Text>& activation, bool fast_accum, std::int64_t device,
    const std::optional<Text>& architecture, bool is_experts) {
  require(x_type == ScalarType::Half || x_type == ScalarType::BFloat16,
          "warm: x must be float16 or bfloat16, got ", TypeName{x_type});
  const WeightInfo info =
      info_of("warm", scheme, n, k, scale_type, has_group_index, /*has_channel_scales=*/false);

  std::tuple<Texts, Texts, Texts> fields;
  auto& [entries, texts, targets] = fields;
  for (const auto& [entry, text, target] : cuda::possible_kernels(
           info, float_type("warm", "x", x_type),
           activation ? parse_activation("warm", *activation) : Activation::kNone, fast_accum,
           architecture ? cuda::architecture_named(*architecture, "--arch")
                        : cuda::architecture_of(static_cast<int>(device)),
           is_experts)) {
    entries.push_back(entry);
    texts.push_back(text);
    targets.push_back(target);
  }
  return fields;
}

bool compile_into_cache(const Text& entry, const Text& text, const Text& target) {
  return cuda::compile_into_cache({entry, text, target});
}

void* checked_y(const Tensor& y, const Tensor& x, const MatrixView& rows, std::int64_t n) {
  require(y.device() == x.device() && y.scalar_type() == scalar_type(rows.type) &&
              y.is_contiguous() && y.numel() == rows.rows * n,
          "linear: y must be contiguous [M, N] = [", rows.rows, ", ", n,
          "] of x's type and device, got ", ShapeOf{y}, " of ", TypeName{y.scalar_type()}, " on ",
          DeviceOf{y});
  return y.mutable_data_ptr();
}

// Writes into the caller's y, which a test can poison and surround with guard bands.
// With `scales`, x is codes.
void linear_into(const Tensor& y, const Tensor& x, const Tensor& packed, const Text& layout,
                 const std::optional<Tensor>& bias, const std::optional<Text>& activation,
                 const std::optional<Text>& configuration, bool fast_accum,
                 const OptionalTensor& scales, const OptionalTensor& zero_points) {
  std::optional<TokenTensors> tokens;
  if (scales) tokens = {*scales, zero_points, y.scalar_type()};
  BoundCall bound("linear", x, packed, layout, tokens);
  bound.bind_options(bias, activation, fast_accum);
  bound.call.y = checked_y(y, x, bound.call.x,
                           output_columns(bound.call.weight.layout.info.n, bound.call.activation));
  if (!configuration) {
    linear(bound.call, bound.rows.context());
    return;
  }
  require(x.is_cuda(), "linear: a configuration needs x on a GPU, got ", DeviceOf{x});
  check_linear(bound.call, bound.rows.context());
  if (bound.call.x.rows > 0) cuda::linear(bound.call, bound.rows.context(), *configuration);
}

void grouped_linear_into(const Tensor& y, const Tensor& x, const Tensor& packed, const Text& layout,
                         const Tensor& offsets, const OptionalTensor& bias,
                         const std::optional<Text>& activation,
                         const std::optional<Text>& configuration, bool fast_accum,
                         const OptionalTensor& scales, const OptionalTensor& zero_points) {
  std::optional<TokenTensors> tokens;
  if (scales) tokens = {*scales, zero_points, y.scalar_type()};
  BoundRows rows("grouped_linear", x);
  GroupedCall call =
      bind_grouped(rows, packed, layout, offsets, bias, activation, fast_accum, tokens);
  call.y = checked_y(y, x, call.x, output_columns(call.experts.layout.info.n, call.activation));
  if (!configuration) {
    grouped_linear(call, rows.context());
    return;
  }
  require(x.is_cuda(), "grouped_linear: a configuration needs x on a GPU, got ", DeviceOf{x});
  check_grouped_linear(call, rows.context());
  cuda::grouped_linear(call, rows.context(), *configuration);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_configurations(str layout, int device, bool fast_accum=False) -> str[]");
  library.def("_grouped_configurations(str layout, int device, bool fast_accum=False) -> str[]");
  library.def("_chosen_configuration(str layout, int m, int device, bool fast_accum=False) -> str");
  library.def(
      "_precompile(str layout, ScalarType x_type, str configuration, int device, bool "
      "fast_accum=False) -> ()");
  library.def(
      "_possible_kernels(str scheme, int n, int k, ScalarType scale_type, bool has_group_index, "
      "ScalarType x_type, str? activation, bool fast_accum, int device, str? architecture, "
      "bool is_experts=False) -> (str[], str[], str[])");
  library.def("_folding_share(Tensor packed, str layout) -> float");
  library.def("_compile_into_cache(str entry, str text, str target) -> bool");
  library.def(
      "_linear_into(Tensor(a!) y, Tensor x, Tensor packed, str layout, Tensor? bias, "
      "str? activation, str? configuration, bool fast_accum=False, Tensor? scales=None, "
      "Tensor? zero_points=None) -> ()");
  library.def(
      "_grouped_linear_into(Tensor(a!) y, Tensor x, Tensor packed, str layout, Tensor offsets, "
      "Tensor? bias, str? activation, str? configuration, bool fast_accum=False, "
      "Tensor? scales=None, Tensor? zero_points=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_configurations", TORCH_BOX(&configurations));
  library.impl("_grouped_configurations", TORCH_BOX(&grouped_configurations));
  library.impl("_chosen_configuration", TORCH_BOX(&chosen_configuration));
  library.impl("_folding_share", TORCH_BOX(&folding_share));
  library.impl("_precompile", TORCH_BOX(&precompile));
  library.impl("_possible_kernels", TORCH_BOX(&possible_kernels));
  library.impl("_compile_into_cache", TORCH_BOX(&compile_into_cache));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_grouped_linear_into", TORCH_BOX(&grouped_linear_into));
  library.impl("_linear_into", TORCH_BOX(&linear_into));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("_grouped_linear_into", TORCH_BOX(&grouped_linear_into));
  library.impl("_linear_into", TORCH_BOX(&linear_into));
}

}  // namespace needlefish::binding
