// The operators on x. At small M their host time exceeds the kernel's, so they do little per call.
#include <tuple>

#include "api/checks.h"
#include "api/run.h"
#include "core/errors.h"
#include "needlefish/capabilities.h"
#include "torch/bound_rows.h"
#include "torch/fields.h"

namespace needlefish::binding {
namespace {

// `n` repeats what the layout says, so that tracing can know y's shape without reading a layout.
Tensor run_linear(const Tensor& x, const Tensor& packed, const Text& layout, std::int64_t n,
                  const OptionArguments& options) {
  BoundRows rows("linear", x);
  Gemm call = rows.gemm(packed, layout, options);
  require(n == call.weight.layout.info.n,
          "linear: n must be the weight's N = ", call.weight.layout.info.n, ", got ", n);
  Tensor y =
      rows.allocate(output_columns(call.weight.layout, call.options), scalar_type(call.x.type));
  call.y = y.mutable_data_ptr();
  run(call, rows.context());
  return y;
}

Tensor linear_operator(const Tensor& x, const Tensor& packed, const Text& layout, std::int64_t n,
                       const OptionalTensor& bias, const std::optional<Text>& activation,
                       bool fast_accum) {
  return run_linear(x, packed, layout, n, {bias, activation, fast_accum});
}

// `source`, the x that was quantised, is there only to receive a gradient.
Tensor linear_codes_operator(const Tensor& codes, const Tensor& packed, const Text& layout,
                             std::int64_t n, const OptionalTensor& bias,
                             const std::optional<Text>& activation, bool fast_accum,
                             const Tensor& scales, const OptionalTensor& zero_points,
                             ScalarType dtype, const OptionalTensor& /*source*/) {
  return run_linear(codes, packed, layout, n,
                    {bias, activation, fast_accum, TokenTensors{scales, zero_points, dtype}});
}

// With `scales`, x is codes, and y has that `dtype`.
Tensor linear_fused_operator(const Tensor& x, const Tensor& packed, const Text& layout,
                             std::int64_t n, const OptionalTensor& bias,
                             const std::optional<Text>& activation, bool fast_accum,
                             const OptionalTensor& norm_weight, double norm_epsilon,
                             const OptionalTensor& residual, const OptionalTensor& scales,
                             const OptionalTensor& zero_points, std::optional<ScalarType> dtype) {
  OptionArguments options{bias, activation, fast_accum, {}, {norm_weight, norm_epsilon, residual}};
  if (scales && dtype) options.tokens = {*scales, zero_points, *dtype};
  return run_linear(x, packed, layout, n, options);
}

Text text_in(const Tensor& characters) {
  check_array("linear", "a text", characters, ScalarType::Byte, 1);
  const std::span bytes = elements<const char>(characters);
  return {{bytes.begin(), bytes.end()}};
}

// The same for a float x on the CPU, with each text as a tensor of its bytes. Inductor's C++ code
// goes through Python to call an operator that takes a string. Only tracing needs y's columns.
Tensor linear_without_strings(const Tensor& x, const Tensor& packed, const Tensor& layout,
                              std::int64_t n, const OptionalTensor& bias,
                              const OptionalTensor& activation, const OptionalTensor& norm_weight,
                              double norm_epsilon, const OptionalTensor& residual,
                              std::int64_t /*columns*/) {
  const auto name = activation ? std::optional(text_in(*activation)) : std::nullopt;
  return run_linear(x, packed, text_in(layout), n,
                    {bias, name, /*fast_accum=*/false, {}, {norm_weight, norm_epsilon, residual}});
}

// Writes into the caller's y, which a test can poison and surround with guard bands.
// With `scales`, x is codes.
void linear_into(const Tensor& y, const Tensor& x, const Tensor& packed, const Text& layout,
                 const OptionalTensor& bias, const std::optional<Text>& activation,
                 const std::optional<Text>& configuration, bool fast_accum,
                 const OptionalTensor& scales, const OptionalTensor& zero_points,
                 const OptionalTensor& norm_weight, double norm_epsilon,
                 const OptionalTensor& residual) {
  OptionArguments options{bias, activation, fast_accum, {}, {norm_weight, norm_epsilon, residual}};
  if (scales) options.tokens = {*scales, zero_points, y.scalar_type()};
  BoundRows rows("linear", x);
  Gemm call = rows.gemm(packed, layout, options);
  call.y = rows.output(y, call.x, output_columns(call.weight.layout, call.options));
  run(call, rows.context(), configuration.value_or(Text{}));
}

std::tuple<Tensor, Tensor, OptionalTensor> quantize_activations_operator(const Tensor& x,
                                                                         const Tensor& packed,
                                                                         const Text& layout) {
  BoundRows rows("quantize_activations", x);
  const PackedView weight = rows.weight(packed, layout);
  const WeightInfo& info = weight.layout.info;
  const MatrixView floats = rows.floats(info.k);
  check_quantizes("quantize_activations", info.scheme);
  const Tensor codes = rows.allocate(info.k, code_type(info.scheme));
  const std::int64_t groups = activation_groups(info);
  const bool transposes =
      groups > 1 && capabilities_of(rows.context().family).prefers_transposed_scales;
  const Tensor scales = transposes
                            ? allocate_transposed(rows.shape(groups), ScalarType::Float, x.device())
                            : rows.allocate(groups, ScalarType::Float);
  OptionalTensor zero_points;
  if (info.scheme.activation_zero_points) zero_points = rows.allocate(1, ScalarType::Int);
  quantize_activations(floats, weight,
                       {elements<std::uint8_t>(codes).data(), elements<float>(scales).data(),
                        elements<std::int32_t>(zero_points).data(), transposes ? floats.rows : 0},
                       rows.context());
  return {codes, scales, zero_points};
}

// Tells tracing whether the codes are integers, how many scales a row has, and whether it has a
// zero point.
std::tuple<bool, std::int64_t, bool> describe_activations(const Text& layout) {
  const WeightInfo info = PackedLayout::parse(layout).info;
  check_quantizes("quantize_activations", info.scheme);
  return {is_integer(info.scheme.activation), activation_groups(info),
          info.scheme.activation_zero_points};
}

void implement(auto& library) {
  library.impl("linear", TORCH_BOX(&linear_operator));
  library.impl("_linear_forward", TORCH_BOX(&linear_operator));
  library.impl("linear_codes", TORCH_BOX(&linear_codes_operator));
  library.impl("_linear_codes_forward", TORCH_BOX(&linear_codes_operator));
  library.impl("_linear_fused", TORCH_BOX(&linear_fused_operator));
  library.impl("_linear_into", TORCH_BOX(&linear_into));
  library.impl("quantize_activations", TORCH_BOX(&quantize_activations_operator));
}

}  // namespace

// Python adds output shapes and autocast to each pair, and a gradient to its first.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kOperands = "Tensor x, Tensor packed, str layout";
  const std::string shared = concatenate("(", kOperands, ", int n", kOptionArguments);
  define(library, "linear", shared, ") -> Tensor");
  define(library, "_linear_forward", shared, ") -> Tensor");
  define(library, "linear_codes", shared, kTokenArguments, ") -> Tensor");
  define(library, "_linear_codes_forward", shared, kTokenArguments, ") -> Tensor");
  constexpr std::string_view kNeighbours =
      ", Tensor? norm_weight=None, float norm_eps=0.0, Tensor? residual=None";
  define(library, "_linear_fused", shared, kNeighbours,
         ", Tensor? scales=None, Tensor? zero_points=None, ScalarType? dtype=None) -> Tensor");
  library.def(
      "_linear_without_strings(Tensor x, Tensor packed, Tensor layout, int n, Tensor? bias, "
      "Tensor? activation, Tensor? norm_weight, float norm_eps, Tensor? residual, int columns) -> "
      "Tensor");
  define(library, "_linear_into(Tensor(a!) y, ", kOperands, kTestArguments, kNeighbours, ") -> ()");
  library.def(
      "quantize_activations(Tensor x, Tensor packed, str layout) -> (Tensor, Tensor, Tensor?)");
  library.def("_describe_activations(str layout) -> (bool, int, bool)");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_activations", TORCH_BOX(&describe_activations));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  implement(library);
  library.impl("_linear_without_strings", TORCH_BOX(&linear_without_strings));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) { implement(library); }

}  // namespace needlefish::binding
