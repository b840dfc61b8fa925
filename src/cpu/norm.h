// RMSNorm of the rows of x, before the product.
#pragma once

#include <cstddef>
#include <span>

#include "core/buffer.h"
#include "core/gemm.h"

namespace needlefish::cpu {

// Normalises one row in place, and rounds it to `type`, which the norm's weight has too.
void normalize(std::span<float> row, const RmsNorm& norm, FloatType type);

// Returns the contiguous, normalised rows of x, in x's type.
Buffer<std::byte> normalized_copy(const MatrixView& x, const RmsNorm& norm, const Context& context);

}  // namespace needlefish::cpu
