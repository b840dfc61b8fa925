// Queues the kernels of one call.
#pragma once

#include "cuda/plan.h"
#include "cuda/sections.h"
#include "needlefish/linear.h"

namespace needlefish::cuda {

layout::Operands operands_of(const LinearCall& call, const Sections& sections);

// M is at least 1, and x has a 16-bit type.
void launch_linear(const LinearCall& call, const Sections& sections, const Plan& plan,
                   const Architecture& architecture, const Context& context);

}  // namespace needlefish::cuda
