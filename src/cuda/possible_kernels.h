// Lists kernels ahead of their first use. It needs none of a weight's values.
#pragma once

#include <cstdint>
#include <vector>

#include "core/gemm.h"
#include "cuda/runtime/architecture.h"
#include "cuda/runtime/kernel_source.h"
#include "needlefish/context.h"

namespace needlefish::cuda {

// Every kernel that linear() can launch for such a weight: at any M, with or without a bias, for a
// float x of any strides, a y that starts at a multiple of 16 bytes, and any count of
// multiprocessors. If `is_grouped`, the list is for grouped_linear() and expert_block(). It may
// name a kernel more than once.
std::vector<KernelSource> possible_kernels(const WeightInfo& info, FloatType x_type,
                                           const GemmOptions& options,
                                           const Architecture& architecture,
                                           bool is_grouped = false);

// The same for a weight that has been packed, whose slots are known.
std::vector<KernelSource> possible_kernels(const PackedLayout& packed, FloatType x_type,
                                           const GemmOptions& options,
                                           const Architecture& architecture, bool is_grouped);

// Those that linear() launches on the context's GPU, for a contiguous x of up to `most_rows` rows.
// They are about a third of the possible ones.
std::vector<KernelSource> chosen_kernels(const PackedLayout& packed, FloatType x_type,
                                         const GemmOptions& options, std::int64_t most_rows,
                                         const Context& context);

}  // namespace needlefish::cuda
