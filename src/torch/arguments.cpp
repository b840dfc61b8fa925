#include "torch/arguments.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cctype>
#include <stdexcept>
#include <vector>

#include "core/errors.h"

namespace needlefish::binding {
namespace {

// The C interface has its own numbers for types and devices.
template <typename Enum>
std::int32_t shim_code(Enum value) {
  return torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(value));
}

// The C interface logs the cause and returns only a code.
[[noreturn]] void fail_to_allocate(Sizes sizes, ScalarType type, Device device) {
  throw std::runtime_error(concatenate("PyTorch could not allocate ", ListOf{sizes}, " of ",
                                       TypeName{type}, ", and has logged why; most likely ",
                                       device.is_cuda() ? "CUDA" : "CPU", " out of memory."));
}

// In memory, dimensions go from `outermost` to the last, and then on from the first.
// Not torch::stable::empty, which looks its operator up by name and boxes the sizes on every call.
Tensor allocate_rotated(Sizes sizes, std::size_t outermost, ScalarType type, Device device) {
  std::vector<std::int64_t> strides(sizes.size());
  std::uint64_t stride = 1;  // Unsigned, so that sizes which PyTorch will refuse merely wrap.
  for (std::size_t rank = sizes.size(); rank-- > 0;) {
    const std::size_t axis = (outermost + rank) % sizes.size();
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::uint64_t>(sizes[axis], 1);
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<std::int64_t>(sizes.size()), sizes.data(),
                               strides.data(), shim_code(type), shim_code(device.type()),
                               device.index(), &handle) != AOTI_TORCH_SUCCESS) {
    fail_to_allocate(sizes, type, device);
  }
  return Tensor(handle);
}

}  // namespace

std::string to_string(ListOf list) {
  std::string text;
  for (const std::int64_t value : list.values) text += concatenate(text.empty() ? "" : ", ", value);
  return concatenate("[", text, "]");
}

std::string to_string(ShapeOf shape) { return to_string(ListOf{shape.tensor.sizes()}); }

std::string to_string(DeviceOf device) {
  if (device.tensor.is_cuda()) return concatenate("cuda:", device.tensor.get_device_index());
  return device.tensor.is_cpu() ? "cpu" : "another kind of device";
}

std::string to_string(TypeName name) {
  switch (name.type) {
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    default:
      std::string text = torch::headeronly::toString(name.type);
      for (char& letter : text) letter = static_cast<char>(std::tolower(letter));
      return text;
  }
}

FloatType float_type(std::string_view operation, std::string_view name, ScalarType type) {
  if (type == ScalarType::BFloat16) return FloatType::kBFloat16;
  if (type == ScalarType::Half) return FloatType::kFloat16;
  require(type == ScalarType::Float, operation, ": ", name,
          " must be float32, float16 or bfloat16, got ", TypeName{type});
  return FloatType::kFloat32;
}

ScalarType scalar_type(FloatType type) {
  if (type == FloatType::kBFloat16) return ScalarType::BFloat16;
  return type == FloatType::kFloat16 ? ScalarType::Half : ScalarType::Float;
}

Tensor allocate(Sizes sizes, ScalarType type, Device device) {
  return allocate_rotated(sizes, 0, type, device);
}

Tensor allocate_transposed(Sizes sizes, ScalarType type, Device device) {
  return allocate_rotated(sizes, sizes.size() - 1, type, device);
}

Tensor contiguous_copy(const Tensor& tensor) {
  try {
    return torch::stable::contiguous(tensor);
  } catch (const std::runtime_error&) {
    fail_to_allocate(tensor.sizes(), tensor.scalar_type(), tensor.device());
  }
}

void require_storage(std::string_view operation, std::string_view name, const Tensor& tensor) {
  std::int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  require(bytes > 0 || tensor.numel() == 0, operation, ": ", name,
          " must have data, got a tensor whose storage was freed");
}

void torch_threads(std::int64_t count, const RangeTask& task) {
  torch::stable::parallel_for(0, count, /*grain_size=*/1, task);
}

}  // namespace needlefish::binding

needlefish::binding::Text torch::stable::detail::ToImpl<needlefish::binding::Text>::call(
    StableIValue value, std::uint64_t /*build_version*/, bool /*is_internal*/) {
  auto* const handle = torch::stable::detail::to<StringHandle>(value);
  std::size_t length = 0;
  const char* data = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
  needlefish::binding::Text text{std::string(data, length)};
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}
