// Chooses how to run a call. Pure functions: nothing is timed, and no GPU is needed.
#pragma once

#include "cuda/plan.h"

namespace needlefish::cuda {

// Cuts the problem into tiles of this tiling.
Plan plan_with(const layout::Tiling& tiling, const Problem& problem);

// The plan that the cost model expects to be quickest.
Plan choose_plan(const Problem& problem);

}  // namespace needlefish::cuda
