#include "api/checks.h"

#include <cmath>
#include <cstdint>

#include "api/backend.h"
#include "core/checks.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/token_code.h"

namespace needlefish {
namespace {

constexpr int kPackedAlignment = 16;

void check_pointer(std::string_view operation, std::string_view name, const void* pointer,
                   int alignment) {
  require(pointer != nullptr, operation, ": ", name, " must have data, got a null pointer");
  const std::uintptr_t excess = reinterpret_cast<std::uintptr_t>(pointer) % alignment;
  require(excess == 0, operation, ": ", name, " must be aligned to ", alignment,
          " bytes, got an address that is off by ", excess);
}

void check_activations(std::string_view operation, const Scheme& scheme, const ActivationView& x,
                       std::int64_t rows) {
  check_quantizes(operation, scheme);
  require(x.scale_pitch == 0 || (x.scale_pitch >= rows && x.scale_pitch <= kMaxRows), operation,
          ": the scale_pitch of x must be 0, or from its ", rows, " rows to ", kMaxRows, ", got ",
          x.scale_pitch);
  check_pointer(operation, "the codes of x", x.codes, 1);
  check_pointer(operation, "the scales of x", x.scales, alignof(float));
  if (scheme.activation_zero_points) {
    check_pointer(operation, "the zero points of x", x.zero_points, alignof(std::int32_t));
  } else {
    require(x.zero_points == nullptr, operation,
            ": zero points of x need a scheme that ends in -azp, got ", scheme);
  }
}

void check_norm(std::string_view operation, const RmsNorm& norm, FloatType type,
                const PackedLayout& layout) {
  check_pointer(operation, "the norm's weight", norm.weight, size_of(type));
  require(std::isfinite(norm.epsilon) && norm.epsilon >= 0, operation,
          ": the norm's epsilon must be finite and not negative, got ", norm.epsilon);
  const std::int64_t inputs = layout.gathers ? layout.slots * layout.slot_size : layout.info.k;
  require(inputs <= kMaxQuantizedInputs, operation, ": with a norm K must be at most ",
          kMaxQuantizedInputs, ", counting the padding of groups, got ", inputs);
}

// Checks the data that x has, or the codes that stand in for it.
void check_prologue(std::string_view operation, const MatrixView& x, const PackedLayout& layout,
                    const Prologue& prologue) {
  const auto& [quantized_x, norm] = prologue;
  require(!norm || !prologue.has_codes(), operation,
          ": a norm needs a float x, got one that is already quantised");
  if (norm) check_norm(operation, *norm, x.type, layout);
  if (x.rows == 0) return;  // An empty array need have no address.
  if (prologue.has_codes()) {
    check_activations(operation, layout.info.scheme, quantized_x, x.rows);
  } else {
    check_pointer(operation, "x", x.data, size_of(x.type));
  }
}

void check_output_scale(OutputScale output, DeviceFamily family) {
  require(capabilities_of(family).int8_y, "linear: on ", family,
          ", y must have x's type, got a scale for int8");
  require(std::isfinite(output.scale) && output.scale >= layout::kLeastTokenScale,
          "linear: the scale of y must be finite and at least 2^-126, got ", output.scale);
  require(output.zero_point == static_cast<std::int8_t>(output.zero_point),
          "linear: the zero point of y must be from -128 to 127, got ", output.zero_point);
}

void check_epilogue(std::string_view operation, const MatrixView& x, const PackedLayout& layout,
                    const Epilogue& epilogue) {
  const auto& [bias, activation, output_scale, residual] = epilogue;
  require(!is_gated(activation) || layout.info.n % 2 == 0, operation,
          ": a gated activation needs an even N, got ", layout.info.n);
  if (output_scale) check_output_scale(*output_scale, layout.family);
  if (x.rows == 0) return;
  if (bias != nullptr) check_pointer(operation, "the bias", bias, size_of(x.type));
  if (residual != nullptr) check_pointer(operation, "the residual", residual, size_of(x.type));
}

void check_y(std::string_view operation, const MatrixView& x, const void* y,
             const Epilogue& epilogue) {
  if (x.rows > 0) check_pointer(operation, "y", y, epilogue.output_scale ? 1 : size_of(x.type));
}

// Checks a layer of experts, but not the data of x or y.
void check_experts(std::string_view operation, const MatrixView& x, const ExpertsView& experts,
                   const GemmOptions& options, const Context& context) {
  const std::size_t stride = expert_stride(experts.layout);
  require(experts.bytes.size() % stride == 0, operation, ": there must be ", stride,
          " bytes for each expert, got ", experts.bytes.size(), " in all");
  check_expert_count(operation, experts.size());
  check_operands(operation, x, experts[0], context);
  const auto& [prologue, epilogue, fast_accum] = options;
  check_epilogue(operation, x, experts.layout, epilogue);
  require(!epilogue.output_scale, operation, ": y must have x's type, got a scale for int8");
  require(!prologue.norm && epilogue.residual == nullptr, operation,
          ": experts take neither a norm nor a residual");
}

}  // namespace

void check_quantizes(std::string_view operation, const Scheme& scheme) {
  require(quantizes_activations(scheme), operation,
          ": the weight's scheme must have quantised activations, got ", scheme);
}

void check_family(std::string_view operation, const Scheme& scheme, DeviceFamily family) {
  require(scheme != kUnquantized || capabilities_of(family).float_weights, operation,
          ": a weight for ", family, " must be quantised, got w16a16; use the device's own BLAS");
}

void check_supported(std::string_view operation, const WeightInfo& info, DeviceFamily family) {
  if (const auto check = backend_of(family).check_supported) check(operation, info);
}

void check_expert_count(std::string_view operation, std::int64_t count) {
  require(count >= 1 && count <= kMaxExperts, operation, ": there must be from 1 to ", kMaxExperts,
          " experts, got ", count);
}

void check_layout(std::string_view operation, const PackedLayout& layout) {
  const int version = backend_of(layout.family).layout_version;
  require(layout.version >= 1 && layout.version <= version, operation,
          ": this release reads up to version ", version, " of the ", layout.family,
          " layout, got version ", layout.version);
  check_info(operation, layout.info);
  check_family(operation, layout.info.scheme, layout.family);
  check_supported(operation, layout.info, layout.family);
  const SlotShape shape{layout.slot_size, layout.slots, layout.gathers};
  require(is_plausible(shape, layout.info), operation,
          ": the layout's slots must suit its weight, got ", layout);
  check_slots(operation, layout.info, shape);
}

void check_packed(std::string_view operation, const PackedView& packed) {
  check_layout(operation, packed.layout);
  const std::size_t bytes = backend_of(packed.layout.family).packed_bytes(packed.layout);
  require(packed.bytes.size() == bytes, operation, ": a packed weight of layout ", packed.layout,
          " must have ", bytes, " bytes, got ", packed.bytes.size());
  check_pointer(operation, "the packed weight", packed.bytes.data(), kPackedAlignment);
}

void check_operands(std::string_view operation, const MatrixView& x, const PackedView& weight,
                    const Context& context) {
  const PackedLayout& layout = weight.layout;
  require(layout.family == context.family, operation, ": x is on ", context.family,
          ", so the weight must be packed for ", context.family, ", got one packed for ",
          layout.family);
  check_packed(operation, weight);
  require(x.columns == layout.info.k, operation,
          ": the last dimension of x must be the weight's K = ", layout.info.k, ", got ",
          x.columns);
  require(x.rows >= 0 && x.rows <= kMaxRows, operation, ": x must have from 0 to ", kMaxRows,
          " rows, got ", x.rows);
  require(x.type != FloatType::kFloat32 || capabilities_of(context.family).float32_x, operation,
          ": on ", context.family,
          ", x must be float16 or bfloat16, got float32; cast it to one of those");
}

void check_linear(const Gemm& call, const Context& context) {
  constexpr std::string_view kOperation = "linear";
  const PackedLayout& layout = call.weight.layout;
  check_operands(kOperation, call.x, call.weight, context);
  check_epilogue(kOperation, call.x, layout, call.options.epilogue);
  check_prologue(kOperation, call.x, layout, call.options.prologue);
  check_y(kOperation, call.x, call.y, call.options.epilogue);
}

void check_grouped_linear(const GroupedGemm& call, const Context& context) {
  constexpr std::string_view kOperation = "grouped_linear";
  check_experts(kOperation, call.x, call.experts, call.options, context);
  check_pointer(kOperation, "offsets", call.offsets, alignof(std::int32_t));
  check_prologue(kOperation, call.x, call.experts.layout, call.options.prologue);
  check_y(kOperation, call.x, call.y, call.options.epilogue);
}

void check_expert_block(const ExpertBlockCall& call, const Context& context) {
  constexpr std::string_view kOperation = "Experts";
  const ExpertsView& gate_up = call.gate_up.experts;
  const ExpertsView& down = call.down.experts;
  check_experts(kOperation, call.x, gate_up, call.gate_up.options, context);
  MatrixView hidden = call.x;
  hidden.columns = output_columns(gate_up.layout, call.gate_up.options);
  require(down.layout.info.k == hidden.columns, kOperation, ": down must have K = ", hidden.columns,
          ", got ", down.layout.info.k);
  check_experts(kOperation, hidden, down, call.down.options, context);
  require(down.size() == gate_up.size(), kOperation,
          ": gate_up and down must have as many experts, got ", gate_up.size(), " and ",
          down.size());
  const std::int64_t choices = call.weights.columns;
  require(choices <= kMaxChoices && call.x.rows * choices <= kMaxRows, kOperation,
          ": there may be ", kMaxChoices, " choices for a token and ", kMaxRows, " in all, got ",
          choices, " for each of ", call.x.rows);
}

void check_embedding(std::string_view operation, const PackedLayout& layout) {
  const WeightInfo& info = layout.info;
  const Scheme& scheme = info.scheme;
  const bool is_table = traits_of(scheme.weight).kind == ElementKind::kTable;
  require((is_integer(scheme.weight) || (is_table && scheme.weight != WeightElement::kFp4)) &&
              scheme.sparsity != Sparsity::kWeights && scheme.activation != ActivationElement::kFp8,
          operation,
          ": the weight must be dense integers, nf4, iq4 or bfp4, and not for FP8 x, got ", scheme);
  require(!layout.gathers && !info.has_group_index && info.channel_scales == ChannelScales::kNone,
          operation, ": the weight must have no channel_scales, and groups in order whose size ",
          "is a multiple of 16, got ", layout);
}

void check_embedding(const EmbeddingCall& call, const Context& context) {
  constexpr std::string_view kOperation = "embedding";
  const PackedLayout& layout = call.weight.layout;
  require(layout.family == context.family, kOperation, ": the weight must be packed for ",
          context.family, ", got one packed for ", layout.family);
  check_packed(kOperation, call.weight);
  check_embedding(kOperation, layout);
  require(std::ssize(call.indices) <= kMaxRows, kOperation, ": there must be at most ", kMaxRows,
          " indices, got ", call.indices.size());
}

void check_quantize_activations(const MatrixView& x, const PackedView& weight,
                                const ActivationBuffers& out, const Context& context) {
  constexpr std::string_view kOperation = "quantize_activations";
  const Scheme& scheme = weight.layout.info.scheme;
  check_operands(kOperation, x, weight, context);
  check_quantizes(kOperation, scheme);
  if (x.rows == 0) return;
  check_pointer(kOperation, "x", x.data, size_of(x.type));
  check_activations(kOperation, scheme, {out.codes, out.scales, out.zero_points, out.scale_pitch},
                    x.rows);
}

}  // namespace needlefish
