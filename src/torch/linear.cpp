// The `linear` operator. At small M its host time exceeds the kernel's, so it does little per call.
#include "torch/linear.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <stdexcept>
#include <utility>
#include <vector>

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

void check_same_device(std::string_view name, const Tensor& operand, const Tensor& x) {
  require(operand.device() == x.device(), "linear: ", name, " must be on x's device, ", DeviceOf{x},
          ", got ", DeviceOf{operand});
}

void check_bias(const Tensor& bias, const Tensor& x, std::int64_t n) {
  check_same_device("bias", bias, x);
  require(bias.scalar_type() == x.scalar_type(), "linear: bias must have x's type, ",
          TypeName{x.scalar_type()}, ", got ", TypeName{bias.scalar_type()});
  require(bias.dim() == 1 && bias.size(0) == n, "linear: bias must be [N] = [", n, "], got ",
          ShapeOf{bias});
}

// `n` repeats what the layout says, so that tracing can know y's shape without reading a layout.
Tensor linear_operator(const Tensor& x, const Tensor& packed, const Text& layout, std::int64_t n,
                       const std::optional<Tensor>& bias, const std::optional<Text>& activation) {
  BoundLinear bound(x, packed, layout, bias, activation);
  require(n == bound.call.weight.layout.info.n,
          "linear: n must be the weight's N = ", bound.call.weight.layout.info.n, ", got ", n);
  std::vector<std::int64_t> sizes = x.sizes().vec();
  sizes.back() = n;
  Tensor y = allocate(sizes, x.scalar_type(), x.device());
  bound.call.y = y.mutable_data_ptr();
  linear(bound.call, bound.context);
  return y;
}

}  // namespace

BoundLinear::BoundLinear(Tensor x, const Tensor& packed, const Text& layout,
                         std::optional<Tensor> bias, const std::optional<Text>& activation)
    : x_(std::move(x)), bias_(std::move(bias)) {
  check_same_device("weight", packed, x_);
  require(packed.scalar_type() == ScalarType::Byte && packed.is_contiguous(),
          "linear: the packed bytes must be contiguous uint8, got ",
          TypeName{packed.scalar_type()});
  call.weight = {PackedLayout::parse(layout), elements<const std::byte>(packed)};
  const WeightInfo& info = call.weight.layout.info;

  // The library checks these too, but only after a copy of x and all of y have been allocated.
  const FloatType type = float_type("linear", "x", x_.scalar_type());
  require(x_.dim() >= 1 && x_.sizes().back() == info.k,
          "linear: x must be [..., K] with K = ", info.k, ", got ", ShapeOf{x_});
  const std::int64_t rows = x_.numel() / info.k;
  require(rows <= kMaxRows, "linear: x must have at most ", kMaxRows, " rows, got ", rows);
  if (activation) call.activation = parse_activation(*activation);
  if (bias_) {
    check_bias(*bias_, x_, info.n);
    if (!bias_->is_contiguous()) bias_ = torch::stable::contiguous(*bias_);
    call.bias = bias_->const_data_ptr();
  }

  const std::optional<std::int64_t> row_stride = common_row_stride(x_.sizes(), x_.strides());
  if (!row_stride) x_ = torch::stable::contiguous(x_);
  call.x = {.data = x_.const_data_ptr(),
            .type = type,
            .rows = rows,
            .columns = info.k,
            .row_stride = row_stride.value_or(info.k),
            .column_stride = info.k == 1 ? 1 : x_.strides().back()};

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

// Python adds output shapes, autocast and vmap to both, and a gradient to the first.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  constexpr std::string_view kSignature =
      "(Tensor x, Tensor packed, str layout, int n, Tensor? bias, str? activation) -> Tensor";
  library.def(concatenate("linear", kSignature).c_str());
  library.def(concatenate("_linear_forward", kSignature).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("linear", TORCH_BOX(&linear_operator));
  library.impl("_linear_forward", TORCH_BOX(&linear_operator));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("linear", TORCH_BOX(&linear_operator));
  library.impl("_linear_forward", TORCH_BOX(&linear_operator));
}

}  // namespace needlefish::binding
