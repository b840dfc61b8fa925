// Makes a plain matrix of a packed weight, on its GPU.
#pragma once

#include <cstdint>

#include "needlefish/context.h"
#include "needlefish/packed_weight.h"
#include "needlefish/tensor.h"

namespace needlefish::cuda {

// Fills `out`, a contiguous [experts, N, K] array that is aligned to 16 bytes. `first` is expert 0,
// which has passed its checks, and the others follow it at their stride. `type` has 16 bits.
void expand(const PackedView& first, std::int64_t experts, FloatType type, void* out,
            const Context& context);

}  // namespace needlefish::cuda
