// The operators on experts, whose packed bytes are a matrix with a row for each.
#include "torch/experts.h"

#include <optional>
#include <tuple>
#include <vector>

#include "api/backend.h"
#include "api/checks.h"
#include "core/errors.h"
#include "core/expert_block.h"
#include "core/names.h"

namespace needlefish::binding {
namespace {

Tensor run_grouped(const Tensor& x, const Tensor& packed, const Text& layout, const Tensor& offsets,
                   const OptionalTensor& bias, const std::optional<Text>& activation,
                   bool fast_accum, const std::optional<TokenTensors>& tokens) {
  BoundRows rows("grouped_linear", x);
  GroupedCall call =
      bind_grouped(rows, packed, layout, offsets, bias, activation, fast_accum, tokens);
  Tensor y = rows.allocate(output_columns(call.experts.layout.info.n, call.activation),
                           scalar_type(call.x.type));
  call.y = y.mutable_data_ptr();
  grouped_linear(call, rows.context());
  return y;
}

Tensor grouped_linear_operator(const Tensor& x, const Tensor& packed, const Text& layout,
                               const Tensor& offsets, const OptionalTensor& bias,
                               const std::optional<Text>& activation, bool fast_accum) {
  return run_grouped(x, packed, layout, offsets, bias, activation, fast_accum, std::nullopt);
}

// `source`, the x that was quantised, is there only so that a backward pass reaches the operator.
Tensor grouped_codes_operator(const Tensor& codes, const Tensor& packed, const Text& layout,
                              const Tensor& offsets, const OptionalTensor& bias,
                              const std::optional<Text>& activation, bool fast_accum,
                              const Tensor& scales, const OptionalTensor& zero_points,
                              ScalarType dtype, const OptionalTensor& /*source*/) {
  return run_grouped(codes, packed, layout, offsets, bias, activation, fast_accum,
                     TokenTensors{scales, zero_points, dtype});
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
    return ExpertLayer{experts, rows.bias(bias_name, bias, x.scalar_type(), "[E, N]",
                                          {packed.size(0), experts.layout.info.n})};
  };
  ExpertBlockCall call{
      .gate_up = layer("gate_up", gate_up, gate_up_layout, "gate_up_bias", gate_up_bias),
      .down = layer("down", down, down_layout, "down_bias", down_bias),
      .activation = parse_activation(kOperation, activation),
      .fast_accum = fast_accum};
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
  check_expert_block(call, rows.context());
  if (call.x.rows > 0) backend_of(rows.context().family).expert_block(call, rows.context());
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
  library.impl("expert_block", TORCH_BOX(&expert_block_operator));
  library.impl("_expert_block_forward", TORCH_BOX(&expert_block_operator));
}

}  // namespace

GroupedCall bind_grouped(BoundRows& rows, const Tensor& packed, const Text& layout,
                         const Tensor& offsets, const OptionalTensor& bias,
                         const std::optional<Text>& activation, bool fast_accum,
                         const std::optional<TokenTensors>& tokens) {
  GroupedCall call{.experts = rows.experts("weight", packed, layout), .fast_accum = fast_accum};
  const WeightInfo& info = call.experts.layout.info;
  const std::int64_t experts = packed.size(0);
  std::tie(call.x, call.quantized_x) = rows.floats_or_codes(info, tokens);
  call.offsets = rows.array<std::int32_t>("offsets", offsets, ScalarType::Int, "[E]", {experts});
  call.bias = rows.bias("bias", bias, scalar_type(call.x.type), "[E, N]", {experts, info.n});
  if (activation) call.activation = parse_activation(rows.operation(), *activation);
  return call;
}

// In pairs, as linear is.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kGrouped =
      "(Tensor x, Tensor packed, str layout, Tensor offsets, Tensor? bias, str? activation, "
      "bool fast_accum";
  constexpr std::string_view kBlock =
      "(Tensor x, Tensor indices, Tensor weights, Tensor gate_up, str gate_up_layout, "
      "Tensor? gate_up_bias, Tensor down, str down_layout, Tensor? down_bias, str activation, "
      "bool fast_accum) -> Tensor";
  define(library, "grouped_linear", kGrouped, ") -> Tensor");
  define(library, "_grouped_linear_forward", kGrouped, ") -> Tensor");
  define(library, "grouped_linear_codes", kGrouped, kTokenArguments, ") -> Tensor");
  define(library, "_grouped_linear_codes_forward", kGrouped, kTokenArguments, ") -> Tensor");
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
