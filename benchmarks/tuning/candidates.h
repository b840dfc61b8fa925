// The plans that compete for a call.
#pragma once

#include <vector>

#include "cuda/tuning/plan.h"

namespace needlefish::tuning {

// All that choose_plan() ranks, in its order.
std::vector<cuda::Plan> eligible_plans(const cuda::Problem& problem);

// Those that the model does not clearly rule out, with the likeliest first. They include tiles that
// the chooser passes over for having more tokens than it needs, if they are of another kind.
std::vector<cuda::Plan> plans_worth_timing(const cuda::Problem& problem);

}  // namespace needlefish::tuning
