// The operators on x. At small M their host time exceeds the kernel's, so they do little per call.
#include "torch/linear.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "api/checks.h"
#include "core/errors.h"

namespace needlefish::binding {
namespace {

// Looked up on first use, because a CPU build of PyTorch has no libtorch_cuda.
void* current_stream(int device) {
  using GetStream = AOTITorchError (*)(std::int32_t device, void** stream);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("linear: this PyTorch is not a CUDA build");
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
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

ScalarType code_type(const Scheme& scheme) {
  return is_integer(scheme.activation) ? ScalarType::Char : ScalarType::Float8_e4m3fn;
}

// `n` repeats what the layout says, so that tracing can know y's shape without reading a layout.
Tensor run_linear(BoundCall& bound, std::int64_t n) {
  require(n == bound.call.weight.layout.info.n,
          "linear: n must be the weight's N = ", bound.call.weight.layout.info.n, ", got ", n);
  Tensor y = bound.allocate_rows(n, scalar_type(bound.call.x.type));
  bound.call.y = y.mutable_data_ptr();
  linear(bound.call, bound.context);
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
  const Tensor codes = bound.allocate_rows(info.k, code_type(info.scheme));
  const Tensor scales = bound.allocate_rows(activation_groups(info), ScalarType::Float);
  OptionalTensor zero_points;
  if (info.scheme.activation_zero_points) zero_points = bound.allocate_rows(1, ScalarType::Int);
  quantize_activations(bound.call.x, bound.call.weight,
                       {elements<std::uint8_t>(codes).data(), elements<float>(scales).data(),
                        elements<std::int32_t>(zero_points).data()},
                       bound.context);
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

BoundCall::BoundCall(std::string_view operation, Tensor x, const Tensor& packed, const Text& layout,
                     std::optional<TokenTensors> tokens)
    : operation_(operation), x_(std::move(x)), tokens_(std::move(tokens)) {
  check_device("weight", packed);
  require(packed.scalar_type() == ScalarType::Byte && packed.is_contiguous(), operation,
          ": the packed bytes must be contiguous uint8, got ", TypeName{packed.scalar_type()});
  call.weight = {PackedLayout::parse(layout), elements<const std::byte>(packed)};
  const std::int64_t k = call.weight.layout.info.k;

  // The library checks these too, but only after a copy of x and all of y have been allocated.
  call.x.type = tokens_ ? float_type(operation, "the dtype of x", tokens_->y_type)
                        : float_type(operation, "x", x_.scalar_type());
  require(x_.dim() >= 1 && x_.sizes().back() == k, operation, ": x must be [..., K] with K = ", k,
          ", got ", ShapeOf{x_});
  call.x.rows = x_.numel() / k;
  call.x.columns = k;
  require(call.x.rows <= kMaxRows, operation, ": x must have at most ", kMaxRows, " rows, got ",
          call.x.rows);
  if (tokens_) {
    bind_codes(*tokens_);
  } else {
    bind_floats();
  }
  bind_context();
}

void BoundCall::bind_options(OptionalTensor bias, const std::optional<Text>& activation,
                             bool fast_accum) {
  if (activation) call.activation = parse_activation(*activation);
  call.fast_accum = fast_accum;
  if (!bias) return;
  const std::int64_t n = call.weight.layout.info.n;
  check_device("bias", *bias);
  require(bias->scalar_type() == scalar_type(call.x.type), "linear: bias must have x's type, ",
          call.x.type, ", got ", TypeName{bias->scalar_type()});
  require(bias->dim() == 1 && bias->size(0) == n, "linear: bias must be [N] = [", n, "], got ",
          ShapeOf{*bias});
  bias_ = bias->is_contiguous() ? std::move(*bias) : torch::stable::contiguous(*bias);
  call.bias = bias_->const_data_ptr();
}

Tensor BoundCall::allocate_rows(std::int64_t columns, ScalarType type) const {
  std::vector<std::int64_t> sizes = x_.sizes().vec();
  sizes.back() = columns;
  return allocate(sizes, type, x_.device());
}

void BoundCall::check_device(std::string_view name, const Tensor& operand) const {
  require(operand.device() == x_.device(), operation_, ": ", name, " must be on x's device, ",
          DeviceOf{x_}, ", got ", DeviceOf{operand});
}

void BoundCall::bind_floats() {
  const std::optional<std::int64_t> row_stride = common_row_stride(x_.sizes(), x_.strides());
  if (!row_stride) x_ = torch::stable::contiguous(x_);
  call.x.data = x_.const_data_ptr();
  call.x.row_stride = row_stride.value_or(call.x.columns);
  call.x.column_stride = call.x.columns == 1 ? 1 : x_.strides().back();
}

void BoundCall::bind_codes(TokenTensors& tokens) {
  const WeightInfo& info = call.weight.layout.info;
  check_quantizes(operation_, info.scheme);
  require(tokens.zero_points.has_value() == info.scheme.activation_zero_points, operation_,
          ": x must have zero_points exactly if the scheme ends in -azp, got ",
          tokens.zero_points ? "some" : "None", " with ", info.scheme);
  bind_per_token("scales", tokens.scales, ScalarType::Float, activation_groups(info));
  if (tokens.zero_points) bind_per_token("zero_points", *tokens.zero_points, ScalarType::Int, 1);
  bind_per_token("codes", x_, code_type(info.scheme), info.k);
  call.x.row_stride = info.k;
  call.quantized_x = {elements<const std::uint8_t>(x_).data(),
                      elements<const float>(tokens.scales).data(),
                      elements<const std::int32_t>(tokens.zero_points).data()};
}

// Checks that `tensor` has `columns` of `type` for each row of x, and makes it contiguous.
void BoundCall::bind_per_token(std::string_view name, Tensor& tensor, ScalarType type,
                               std::int64_t columns) const {
  check_device(name, tensor);
  require(tensor.scalar_type() == type, operation_, ": the ", name, " of x must be ",
          TypeName{type}, " for ", call.weight.layout.info.scheme, ", got ",
          TypeName{tensor.scalar_type()});
  const Sizes sizes = tensor.sizes();
  require(tensor.dim() == x_.dim() && sizes.back() == columns &&
              std::equal(sizes.begin(), sizes.end() - 1, x_.sizes().begin()),
          operation_, ": the ", name, " of x must be [..., ", columns, "] beside codes of ",
          ShapeOf{x_}, ", got ", ShapeOf{tensor});
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
}

void BoundCall::bind_context() {
  if (!x_.is_cuda()) {
    context.parallel_for = torch_threads;
    return;
  }
  context.family = DeviceFamily::kCuda;
  context.device = x_.get_device_index();
  context.stream = current_stream(context.device);
  context.allocate_scratch = [this](std::size_t bytes) {
    return scratch_
        .emplace(allocate({static_cast<std::int64_t>(bytes)}, ScalarType::Byte, x_.device()))
        .mutable_data_ptr();
  };
}

namespace {

void implement(torch::stable::detail::StableLibrary& library) {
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
  constexpr std::string_view kTokens =
      ", Tensor scales, Tensor? zero_points, ScalarType dtype, Tensor? source";
  library.def(concatenate("linear", kShared, ") -> Tensor").c_str());
  library.def(concatenate("_linear_forward", kShared, ") -> Tensor").c_str());
  library.def(concatenate("linear_codes", kShared, kTokens, ") -> Tensor").c_str());
  library.def(concatenate("_linear_codes_forward", kShared, kTokens, ") -> Tensor").c_str());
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
