#include "torch/bound_rows.h"

#include <atomic>
#include <optional>
#include <tuple>
#include <utility>

#include "api/backend.h"
#include "api/checks.h"
#include "core/errors.h"
#include "core/names.h"
#include "torch/streams.h"

namespace needlefish::binding {
namespace {

// Each call reads the mode, so that it also holds for code that was compiled before it was set.
std::atomic<bool> batch_invariant = false;

void set_batch_invariant(bool mode) { batch_invariant = mode; }

DeviceFamily family_of(std::string_view operation, const Tensor& x) {
  if (x.is_cuda()) return DeviceFamily::kCuda;
  require(x.is_cpu(), operation, ": x must be on a device that has a back end, got ", DeviceOf{x});
  return DeviceFamily::kCpu;
}

// The distance between the rows of [..., K], unless its leading dimensions have no single one.
std::optional<std::int64_t> common_row_stride(Sizes sizes, Sizes strides) {
  std::int64_t rows = 1;
  std::int64_t row_stride = sizes.back();
  for (std::size_t axis = sizes.size() - 1; axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (rows == 1) row_stride = strides[axis];
    if (strides[axis] != rows * row_stride) return std::nullopt;
    rows *= sizes[axis];
  }
  return row_stride;
}

// A loaded program names the layout of the release that exported it. But if it stored the weight
// in the portable form, loading has packed that in today's layout. Sizes tell the two apart.
PackedLayout layout_of(const Tensor& packed, const Text& text) {
  const PackedLayout named = PackedLayout::parse(text);
  PackedLayout current = named;
  current.version = backend_of(named.family).layout_version;
  if (current.version == named.version || packed.dim() == 0) return named;
  const std::size_t bytes = packed.dim() == 1 ? packed_bytes(current) : expert_stride(current);
  return std::cmp_equal(packed.sizes().back(), bytes) ? current : named;
}

}  // namespace

ScalarType code_type(const Scheme& scheme) {
  return is_integer(scheme.activation) ? ScalarType::Char : ScalarType::Float8_e4m3fn;
}

bool is_batch_invariant() { return batch_invariant; }

BoundRows::BoundRows(std::string_view operation, Tensor x)
    : operation_(operation), x_(std::move(x)) {
  require_storage(operation_, "x", x_);
  context_.batch_invariant = batch_invariant;
  context_.family = family_of(operation_, x_);
  switch (context_.family) {
    case DeviceFamily::kCpu:
      context_.parallel_for = torch_threads;
      break;
    case DeviceFamily::kCuda:
      context_.device = x_.get_device_index();
      context_.stream = current_cuda_stream(context_.device);
      context_.allocate_scratch = [this](std::size_t bytes) {
        const auto size = static_cast<std::int64_t>(bytes);
        return held_.emplace_back(binding::allocate({size}, ScalarType::Byte, x_.device()))
            .mutable_data_ptr();
      };
      break;
    case DeviceFamily::kVulkan:  // No tensor is in its memory.
      break;
  }
}

// The library checks these too, but only after a copy of x and all of y have been allocated.
MatrixView BoundRows::sized(std::int64_t k, FloatType type) const {
  require(x_.dim() >= 1 && x_.sizes().back() == k, operation_, ": x must be [..., K] with K = ", k,
          ", got ", ShapeOf{x_});
  const std::int64_t rows = x_.numel() / k;
  require(rows <= kMaxRows, operation_, ": x must have at most ", kMaxRows, " rows, got ", rows);
  return {.type = type, .rows = rows, .columns = k, .row_stride = k};
}

MatrixView BoundRows::floats(std::int64_t k) {
  MatrixView x = sized(k, float_type(operation_, "x", x_.scalar_type()));
  const std::optional<std::int64_t> row_stride = common_row_stride(x_.sizes(), x_.strides());
  if (!row_stride) x_ = contiguous_copy(x_);
  x.data = x_.const_data_ptr();
  x.row_stride = row_stride.value_or(k);
  x.column_stride = k == 1 ? 1 : x_.strides().back();
  return x;
}

Gemm BoundRows::gemm(const Tensor& packed, const Text& layout, const OptionArguments& given) {
  Gemm call{.weight = weight(packed, layout), .options = {.fast_accum = given.fast_accum}};
  const WeightInfo& info = call.weight.layout.info;
  std::tie(call.x, call.options.prologue) = prologue(info, given);
  call.options.epilogue = epilogue(call.x.type, given, "[N]", {info.n});
  const ScalarType type = scalar_type(call.x.type);
  const auto& [norm_weight, norm_epsilon, residual] = given.neighbours;
  if (norm_weight) {
    call.options.prologue.norm = {array("norm_weight", *norm_weight, type, "[K]", {info.k}),
                                  static_cast<float>(norm_epsilon)};
  }
  if (residual) {
    call.options.epilogue.residual = array("residual", *residual, type, "y's shape",
                                           shape(output_columns(call.weight.layout, call.options)));
  }
  return call;
}

GroupedGemm BoundRows::grouped_gemm(const Tensor& packed, const Text& layout, const Tensor& offsets,
                                    const OptionArguments& given) {
  GroupedGemm call{.experts = experts("weight", packed, layout),
                   .options = {.fast_accum = given.fast_accum}};
  const WeightInfo& info = call.experts.layout.info;
  const std::int64_t count = packed.size(0);
  std::tie(call.x, call.options.prologue) = prologue(info, given);
  call.offsets = array<std::int32_t>("offsets", offsets, ScalarType::Int, "[E]", {count});
  call.options.epilogue = epilogue(call.x.type, given, "[E, N]", {count, info.n});
  return call;
}

std::pair<MatrixView, Prologue> BoundRows::prologue(const WeightInfo& info,
                                                    const OptionArguments& given) {
  const std::optional<TokenTensors>& tokens = given.tokens;
  if (!tokens) return {floats(info.k), {}};
  const MatrixView x = sized(info.k, float_type(operation_, "the dtype of x", tokens->y_type));
  check_quantizes(operation_, info.scheme);
  require(tokens->zero_points.has_value() == info.scheme.activation_zero_points, operation_,
          ": x must have zero_points exactly if the scheme ends in -azp, got ",
          tokens->zero_points ? "some" : "None", " with ", info.scheme);
  ActivationView quantized{
      array<std::uint8_t>("the codes of x", x_, code_type(info.scheme), "[..., K]", x_.sizes())};

  constexpr std::string_view kScales = "the scales of x";
  const Tensor& scales = tokens->scales;
  check_array(kScales, scales, ScalarType::Float, "[..., groups]", shape(activation_groups(info)));
  if (scales.strides().back() == x.rows &&
      common_row_stride(scales.sizes(), scales.strides()) == 1) {
    quantized.scale_pitch = x.rows;
    quantized.scales = static_cast<const float*>(scales.const_data_ptr());
  } else {
    quantized.scales = static_cast<const float*>(contiguous_data(scales));
  }
  if (tokens->zero_points) {
    quantized.zero_points = array<std::int32_t>("the zero_points of x", *tokens->zero_points,
                                                ScalarType::Int, "[..., 1]", shape(1));
  }
  return {x, {quantized}};
}

Epilogue BoundRows::epilogue(FloatType type, const OptionArguments& given, std::string_view axes,
                             Sizes sizes) {
  return {.bias = bias("bias", given.bias, scalar_type(type), axes, sizes),
          .activation = given.activation ? parse_activation(operation_, *given.activation)
                                         : Activation::kNone};
}

PackedView BoundRows::weight(const Tensor& packed, const Text& layout) const {
  const PackedView view = packed_view("weight", packed, layout);
  require(packed.dim() == 1, operation_,
          ": weight must be [N, K], got experts; index one, or call grouped_linear");
  return view;
}

PackedView BoundRows::packed_view(std::string_view name, const Tensor& packed,
                                  const Text& layout) const {
  check_operand(name, packed);
  require(packed.scalar_type() == ScalarType::Byte && packed.is_contiguous(), operation_,
          ": the packed bytes must be contiguous uint8, got ", TypeName{packed.scalar_type()});
  note_if_captured(packed, context_);
  return {layout_of(packed, layout), elements<const std::byte>(packed)};
}

ExpertsView BoundRows::experts(std::string_view name, const Tensor& packed,
                               const Text& layout) const {
  const PackedView all = packed_view(name, packed, layout);
  require(packed.dim() == 2 && std::cmp_equal(packed.size(1), expert_stride(all.layout)),
          operation_, ": ", name, " must be experts, packed from a list, got bytes of shape ",
          ShapeOf{packed});
  return {all.layout, all.bytes};
}

const void* BoundRows::bias(std::string_view name, const OptionalTensor& tensor, ScalarType x_type,
                            std::string_view axes, Sizes sizes) {
  if (!tensor) return nullptr;
  require(tensor->scalar_type() == x_type, operation_, ": ", name, " must have x's type, ",
          TypeName{x_type}, ", got ", TypeName{tensor->scalar_type()});
  return array(name, *tensor, x_type, axes, sizes);
}

std::vector<std::int64_t> BoundRows::shape(std::int64_t columns) const {
  std::vector<std::int64_t> sizes = x_.sizes().vec();
  sizes.back() = columns;
  return sizes;
}

Tensor BoundRows::allocate(std::int64_t columns, ScalarType type) const {
  return binding::allocate(shape(columns), type, x_.device());
}

void* BoundRows::output(const Tensor& y, const MatrixView& x, std::int64_t columns) const {
  require(y.device() == x_.device() && y.scalar_type() == scalar_type(x.type) &&
              y.is_contiguous() && y.numel() == x.rows * columns,
          "linear: y must be contiguous [M, N] = [", x.rows, ", ", columns,
          "] of x's type and device, got ", ShapeOf{y}, " of ", TypeName{y.scalar_type()}, " on ",
          DeviceOf{y});
  return y.mutable_data_ptr();
}

void BoundRows::check_operand(std::string_view name, const Tensor& operand) const {
  require(operand.device() == x_.device(), operation_, ": ", name, " must be on x's device, ",
          DeviceOf{x_}, ", got ", DeviceOf{operand});
  require_storage(operation_, name, operand);
}

void BoundRows::check_array(std::string_view name, const Tensor& tensor, ScalarType type,
                            std::string_view axes, Sizes sizes) const {
  check_operand(name, tensor);
  require(tensor.scalar_type() == type, operation_, ": ", name, " must be ", TypeName{type},
          ", got ", TypeName{tensor.scalar_type()});
  require(tensor.sizes().equals(sizes), operation_, ": ", name, " must be ", axes, " = ",
          ListOf{sizes}, ", got ", ShapeOf{tensor});
}

const void* BoundRows::contiguous_data(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.const_data_ptr();
  return held_.emplace_back(contiguous_copy(tensor)).const_data_ptr();
}

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_set_batch_invariant(bool mode) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_set_batch_invariant", TORCH_BOX(&set_batch_invariant));
}

}  // namespace needlefish::binding
