// Queues the kernels of one product.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cuda/launch/product.h"
#include "cuda/tuning/plan.h"

namespace needlefish::cuda {

// Scratch memory holds any copy of x, and then any split-K accumulators. Its size is a multiple of
// 16 bytes.
std::int64_t scratch_bytes(const Product& product, const Plan& plan);

// Queues a planned product, whose M is at least 1. The device's context must be current.
void launch_product(const Product& product, const Plan& plan, std::byte* scratch,
                    const Architecture& architecture, const Context& context);

// Plans and queues a whole call, with the context's scratch memory. `configuration` is as in
// plan_named().
void run_product(const Product& product, const Context& context, std::string_view configuration);

}  // namespace needlefish::cuda
