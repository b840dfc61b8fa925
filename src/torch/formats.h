// A checkpoint's tensors, as the operators take them.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "needlefish/formats.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// From the name of Python's Layout.
Format format_named(std::string_view name);

// Refuses a tensor that is not contiguous in host memory.
std::span<const std::byte> stored_bytes(const OptionalTensor& tensor);

}  // namespace needlefish::binding
