// The operators on experts, whose packed bytes are a matrix with a row for each.
#include <optional>
#include <string>
#include <vector>

#include "api/run.h"
#include "core/errors.h"
#include "core/names.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {
namespace {

Tensor run_grouped(const Tensor& x, const Tensor& packed, const Text& layout, const Tensor& offsets,
                   const OptionArguments& options) {
  BoundRows rows("grouped_linear", x);
  GroupedGemm call = rows.grouped_gemm(packed, layout, offsets, options);
  Tensor y =
      rows.allocate(output_columns(call.experts.layout, call.options), scalar_type(call.x.type));
  call.y = y.mutable_data_ptr();
  run(call, rows.context());
  return y;
}

Tensor grouped_linear_operator(const Tensor& x, const Tensor& packed, const Text& layout,
                               const Tensor& offsets, const OptionalTensor& bias,
                               const std::optional<Text>& activation, bool fast_accum) {
  return run_grouped(x, packed, layout, offsets, {bias, activation, fast_accum});
}

// `source`, the x that was quantised, is there only so that a backward pass reaches the operator.
Tensor grouped_codes_operator(const Tensor& codes, const Tensor& packed, const Text& layout,
                              const Tensor& offsets, const OptionalTensor& bias,
                              const std::optional<Text>& activation, bool fast_accum,
                              const Tensor& scales, const OptionalTensor& zero_points,
                              ScalarType dtype, const OptionalTensor& /*source*/) {
  return run_grouped(codes, packed, layout, offsets,
                     {bias, activation, fast_accum, TokenTensors{scales, zero_points, dtype}});
}

// Writes into the caller's y, which a test can poison and surround with guard bands.
// With `scales`, x is codes.
void grouped_linear_into(const Tensor& y, const Tensor& x, const Tensor& packed, const Text& layout,
                         const Tensor& offsets, const OptionalTensor& bias,
                         const std::optional<Text>& activation,
                         const std::optional<Text>& configuration, bool fast_accum,
                         const OptionalTensor& scales, const OptionalTensor& zero_points) {
  OptionArguments options{bias, activation, fast_accum};
  if (scales) options.tokens = {*scales, zero_points, y.scalar_type()};
  BoundRows rows("grouped_linear", x);
  GroupedGemm call = rows.grouped_gemm(packed, layout, offsets, options);
  call.y = rows.output(y, call.x, output_columns(call.experts.layout, call.options));
  run(call, rows.context(), configuration.value_or(Text{}));
}

Tensor expert_block_operator(const Tensor& x, const Tensor& indices, const Tensor& weights,
                             const Tensor& gate_up, const Text& gate_up_layout,
                             const OptionalTensor& gate_up_bias, const Tensor& down,
                             const Text& down_layout, const OptionalTensor& down_bias,
                             const Text& activation, bool fast_accum) {
  constexpr std::string_view kOperation = "Experts";
  BoundRows rows(kOperation, x);
  const auto layer = [&](std::string_view name, const Tensor& packed, const Text& layout,
                         std::string_view bias_name, const OptionalTensor& bias) {
    const ExpertsView experts = rows.experts(name, packed, layout);
    const void* const bias_data = rows.bias(bias_name, bias, x.scalar_type(), "[E, N]",
                                            {packed.size(0), experts.layout.info.n});
    return ExpertLayer{experts, {.epilogue = {bias_data}, .fast_accum = fast_accum}};
  };
  ExpertBlockCall call{
      .gate_up = layer("gate_up", gate_up, gate_up_layout, "gate_up_bias", gate_up_bias),
      .down = layer("down", down, down_layout, "down_bias", down_bias)};
  call.gate_up.options.epilogue.activation = parse_activation(kOperation, activation);
  call.x = rows.floats(call.gate_up.experts.layout.info.k);

  const std::int64_t choices = indices.dim() == 0 ? 1 : indices.sizes().back();
  const std::vector<std::int64_t> shape = rows.shape(choices);
  call.indices =
      rows.array<std::int64_t>("top_k_index", indices, ScalarType::Long, "[..., k]", shape);
  call.weights = {rows.array("top_k_weights", weights, weights.scalar_type(), "[..., k]", shape),
                  float_type(kOperation, "top_k_weights", weights.scalar_type()), call.x.rows,
                  choices, choices};

  Tensor y = rows.allocate(call.down.experts.layout.info.n, x.scalar_type());
  call.y = y.mutable_data_ptr();
  run(call, rows.context());
  return y;
}

std::int64_t describe_output(const Text& layout, const std::optional<Text>& activation) {
  return output_columns(
      PackedLayout::parse(layout).info.n,
      activation ? parse_activation("grouped_linear", *activation) : Activation::kNone);
}

void implement(auto& library) {
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear_operator));
  library.impl("_grouped_linear_forward", TORCH_BOX(&grouped_linear_operator));
  library.impl("grouped_linear_codes", TORCH_BOX(&grouped_codes_operator));
  library.impl("_grouped_linear_codes_forward", TORCH_BOX(&grouped_codes_operator));
  library.impl("_grouped_linear_into", TORCH_BOX(&grouped_linear_into));
  library.impl("expert_block", TORCH_BOX(&expert_block_operator));
  library.impl("_expert_block_forward", TORCH_BOX(&expert_block_operator));
}

}  // namespace

// Python adds output shapes and autocast to each pair, and a gradient to its first.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kOperands = "Tensor x, Tensor packed, str layout, Tensor offsets";
  const std::string grouped = concatenate("(", kOperands, kOptionArguments);
  constexpr std::string_view kBlock =
      "(Tensor x, Tensor indices, Tensor weights, Tensor gate_up, str gate_up_layout, "
      "Tensor? gate_up_bias, Tensor down, str down_layout, Tensor? down_bias, str activation, "
      "bool fast_accum) -> Tensor";
  define(library, "grouped_linear", grouped, ") -> Tensor");
  define(library, "_grouped_linear_forward", grouped, ") -> Tensor");
  define(library, "grouped_linear_codes", grouped, kTokenArguments, ") -> Tensor");
  define(library, "_grouped_linear_codes_forward", grouped, kTokenArguments, ") -> Tensor");
  define(library, "_grouped_linear_into(Tensor(a!) y, ", kOperands, kTestArguments, ") -> ()");
  define(library, "expert_block", kBlock);
  define(library, "_expert_block_forward", kBlock);
  library.def("_output_columns(str layout, str? activation) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_output_columns", TORCH_BOX(&describe_output));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) { implement(library); }

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) { implement(library); }

}  // namespace needlefish::binding
