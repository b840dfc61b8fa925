// 2:4 pruning by the caller's choice. quantize() keeps the pattern of what these leave.
#pragma once

#include <cstddef>
#include <span>

#include "needlefish/context.h"
#include "needlefish/tensor.h"

namespace needlefish {

// K is a multiple of 4, and `out` is a contiguous [N, K] array of the weight's type.

// Keeps the two of each quad whose `scores` are highest. Those are [N, K], and none is NaN.
void prune_by_score(const MatrixView& weight, const MatrixView& scores, std::span<std::byte> out,
                    const ParallelFor& parallel_for = {});

// Keeps those that are set in `mask`, which is [N, K] and has two in each quad, or fewer.
void prune_by_mask(const MatrixView& weight, std::span<const bool> mask, std::span<std::byte> out,
                   const ParallelFor& parallel_for = {});

}  // namespace needlefish
