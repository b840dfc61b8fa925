// Lists kernels ahead of their first use. Needs no GPU, and none of a weight's values.
#pragma once

#include <vector>

#include "cuda/architecture.h"
#include "cuda/kernel_source.h"
#include "needlefish/linear.h"

namespace needlefish::cuda {

// All that linear() can launch for such a weight: at any M, with or without a bias, for a float x
// of any strides, a y that starts at a multiple of 16 bytes, and any count of multiprocessors.
// If it is grouped, all that grouped_linear() and expert_block() can. Some are listed more than
// once.
std::vector<KernelSource> possible_kernels(const WeightInfo& info, FloatType x_type,
                                           Activation activation, bool fast_accum,
                                           const Architecture& architecture,
                                           bool is_grouped = false);

}  // namespace needlefish::cuda
