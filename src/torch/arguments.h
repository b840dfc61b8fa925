// PyTorch's tensors, strings and threads, as the library takes them.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/errors.h"
#include "needlefish/context.h"
#include "needlefish/tensor.h"

namespace needlefish::binding {

using torch::headeronly::ScalarType;
using torch::stable::Device;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// A `str` argument. PyTorch 2.11's header leaks a copy of each one that it reads as a std::string.
struct Text : std::string {};

// These are written as in Python, and become text only in an error.
struct ListOf {
  Sizes values;
};
struct ShapeOf {
  const Tensor& tensor;
};
struct DeviceOf {
  const Tensor& tensor;
};
struct TypeName {
  ScalarType type;
};
std::string to_string(ListOf list);
std::string to_string(ShapeOf shape);
std::string to_string(DeviceOf device);
std::string to_string(TypeName name);

FloatType float_type(std::string_view operation, std::string_view name, ScalarType type);
ScalarType scalar_type(FloatType type);

// A contiguous, uninitialised tensor from PyTorch's allocator.
Tensor allocate(Sizes sizes, ScalarType type, Device device = Device(torch::headeronly::kCPU));

// An uninitialised tensor whose last dimension is the outermost in memory.
Tensor allocate_transposed(Sizes sizes, ScalarType type, Device device);

// Copies a tensor that is not contiguous.
Tensor contiguous_copy(const Tensor& tensor);

// Sharding and offloading free a tensor's storage and keep its shape. A null bias would be no bias.
void require_storage(std::string_view operation, std::string_view name, const Tensor& tensor);

// The threads that torch.set_num_threads controls.
void torch_threads(std::int64_t count, const RangeTask& task);

// Declares an operator whose schema is put together from parts.
template <typename... Parts>
void define(auto& library, const Parts&... parts) {
  library.def(concatenate(parts...).c_str());
}

// All of a contiguous tensor's memory.
template <typename Element>
std::span<Element> elements(const Tensor& tensor) {
  const std::size_t count = tensor.numel() * tensor.element_size() / sizeof(Element);
  if constexpr (std::is_const_v<Element>) {
    return {static_cast<Element*>(tensor.const_data_ptr()), count};
  } else {
    return {static_cast<Element*>(tensor.mutable_data_ptr()), count};
  }
}

template <typename Element>
std::span<Element> elements(const std::optional<Tensor>& tensor) {
  return tensor ? elements<Element>(*tensor) : std::span<Element>();
}

}  // namespace needlefish::binding

template <>
struct torch::stable::detail::ToImpl<needlefish::binding::Text> {
  static needlefish::binding::Text call(StableIValue value, std::uint64_t build_version,
                                        bool is_internal);
};
