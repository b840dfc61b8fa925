// Chooses how to run a call. Pure functions: nothing is timed, and no GPU is needed.
#pragma once

#include "cuda/plan.h"
#include "needlefish/packed_weight.h"

namespace needlefish::cuda {

// For a contiguous x. Its type plays no part, so a weight has the same tilings for each.
Problem problem_of(const PackedLayout& layout, std::int64_t m, bool fast_accum, int multiprocessors,
                   const Architecture& architecture);

// Cuts the problem into tiles of this tiling.
Plan plan_with(const layout::Tiling& tiling, const Problem& problem);

// The plan that the cost model expects to be quickest.
Plan choose_plan(const Problem& problem);

}  // namespace needlefish::cuda
