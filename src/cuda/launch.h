// Queues the kernels of one product.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cuda/plan.h"
#include "cuda/product.h"

namespace needlefish::cuda {

// A multiple of 16. It holds x, if that must be made, and then the parts of K, if there are any.
std::int64_t scratch_bytes(const Product& product, const Plan& plan);

// M is at least 1. The device's context is current.
void launch_product(const Product& product, const Plan& plan, std::byte* scratch,
                    const Architecture& architecture, const Context& context);

// A whole call, with the context's scratch memory. `configuration` is as in plan_named().
void run_product(const Product& product, const Context& context, std::string_view configuration);

}  // namespace needlefish::cuda
