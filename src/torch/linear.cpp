// The operators on x. At small M their host time exceeds the kernel's, so they do little per call.
#include "torch/linear.h"

#include <tuple>
#include <utility>

#include "api/checks.h"
#include "core/errors.h"
#include "core/names.h"

namespace needlefish::binding {
namespace {

// `n` repeats what the layout says, so that tracing can know y's shape without reading a layout.
Tensor run_linear(BoundCall& bound, std::int64_t n) {
  require(n == bound.call.weight.layout.info.n,
          "linear: n must be the weight's N = ", bound.call.weight.layout.info.n, ", got ", n);
  Tensor y = bound.allocate_y(scalar_type(bound.call.x.type));
  linear(bound.call, bound.rows.context());
  return y;
}

Tensor linear_operator(const Tensor& x, const Tensor& packed, const Text& layout, std::int64_t n,
                       const OptionalTensor& bias, const std::optional<Text>& activation,
                       bool fast_accum) {
  BoundCall bound("linear", x, packed, layout);
  bound.bind_options(bias, activation, fast_accum);
  return run_linear(bound, n);
}

// `source`, the x that was quantised, is there only to receive a gradient.
Tensor linear_codes_operator(const Tensor& codes, const Tensor& packed, const Text& layout,
                             std::int64_t n, const OptionalTensor& bias,
                             const std::optional<Text>& activation, bool fast_accum,
                             const Tensor& scales, const OptionalTensor& zero_points,
                             ScalarType dtype, const OptionalTensor& /*source*/) {
  BoundCall bound("linear", codes, packed, layout, TokenTensors{scales, zero_points, dtype});
  bound.bind_options(bias, activation, fast_accum);
  return run_linear(bound, n);
}

std::tuple<Tensor, Tensor, OptionalTensor> quantize_activations_operator(const Tensor& x,
                                                                         const Tensor& packed,
                                                                         const Text& layout) {
  const BoundCall bound("quantize_activations", x, packed, layout);
  const WeightInfo& info = bound.call.weight.layout.info;
  check_quantizes("quantize_activations", info.scheme);
  const Tensor codes = bound.rows.allocate(info.k, code_type(info.scheme));
  // A GPU reads scales with the tokens side by side.
  const std::int64_t groups = activation_groups(info);
  const bool transposes = x.is_cuda() && groups > 1;
  const Tensor scales =
      transposes ? allocate_transposed(bound.rows.shape(groups), ScalarType::Float, x.device())
                 : bound.rows.allocate(groups, ScalarType::Float);
  OptionalTensor zero_points;
  if (info.scheme.activation_zero_points) zero_points = bound.rows.allocate(1, ScalarType::Int);
  quantize_activations(
      bound.call.x, bound.call.weight,
      {elements<std::uint8_t>(codes).data(), elements<float>(scales).data(),
       elements<std::int32_t>(zero_points).data(), transposes ? bound.call.x.rows : 0},
      bound.rows.context());
  return {codes, scales, zero_points};
}

// For tracing: whether the codes are integers, the scales in a row, and whether it has a zero
// point.
std::tuple<bool, std::int64_t, bool> describe_activations(const Text& layout) {
  const WeightInfo info = PackedLayout::parse(layout).info;
  check_quantizes("quantize_activations", info.scheme);
  return {is_integer(info.scheme.activation), activation_groups(info),
          info.scheme.activation_zero_points};
}

}  // namespace

BoundCall::BoundCall(std::string_view operation, const Tensor& x, const Tensor& packed,
                     const Text& layout, const std::optional<TokenTensors>& tokens)
    : rows(operation, x), call{.weight = rows.weight("weight", packed, layout)} {
  require(packed.dim() == 1, operation,
          ": weight must be [N, K], got experts; index one, or call grouped_linear");
  std::tie(call.x, call.quantized_x) = rows.floats_or_codes(call.weight.layout.info, tokens);
}

void BoundCall::bind_options(const OptionalTensor& bias, const std::optional<Text>& activation,
                             bool fast_accum) {
  if (activation) call.activation = parse_activation(rows.operation(), *activation);
  call.fast_accum = fast_accum;
  call.bias = rows.bias("bias", bias, scalar_type(call.x.type), "[N]", {call.weight.layout.info.n});
}

Tensor BoundCall::allocate_y(ScalarType type) {
  Tensor y = rows.allocate(output_columns(call.weight.layout.info.n, call.activation), type);
  call.y = y.mutable_data_ptr();
  return y;
}

namespace {

void implement(auto& library) {
  library.impl("linear", TORCH_BOX(&linear_operator));
  library.impl("_linear_forward", TORCH_BOX(&linear_operator));
  library.impl("linear_codes", TORCH_BOX(&linear_codes_operator));
  library.impl("_linear_codes_forward", TORCH_BOX(&linear_codes_operator));
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations_operator));
}

}  // namespace

// Python adds output shapes and autocast to each pair, and a gradient to its first.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kShared =
      "(Tensor x, Tensor packed, str layout, int n, Tensor? bias, str? activation, bool fast_accum";
  define(library, "linear", kShared, ") -> Tensor");
  define(library, "_linear_forward", kShared, ") -> Tensor");
  define(library, "linear_codes", kShared, kTokenArguments, ") -> Tensor");
  define(library, "_linear_codes_forward", kShared, kTokenArguments, ") -> Tensor");
  library.def(
      "quantize_activations(Tensor x, Tensor packed, str layout) -> (Tensor, Tensor, Tensor?)");
  library.def("_describe_activations(str layout) -> (bool, int, bool)");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_activations", TORCH_BOX(&describe_activations));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) { implement(library); }

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) { implement(library); }

}  // namespace needlefish::binding
