// Looks rows up in a packed weight, for the binding: y[t] = W[indices[t]].
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/packed_weight.h"

namespace needlefish {

struct EmbeddingCall {
  PackedView weight;
  std::span<const std::int64_t> indices;  // [T], on the weight's device.
  FloatType type = FloatType::kFloat32;
  void* y = nullptr;  // A contiguous [T, K] of that type.
};

}  // namespace needlefish
