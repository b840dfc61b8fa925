// How long a plan will take on a Hopper GPU.
#pragma once

#include "cuda/plan.h"

namespace needlefish::cuda {

// A cluster lies within one GPC, so clusters of more blocks than this leave some SMs unused.
inline constexpr int kLargestEvenCluster = 2;

// The runs of at most `tokens` rows that the problem's experts have, if rows go to them at random.
std::int64_t likely_runs(const Problem& problem, int tokens);

// Good for ranking plans. `benchmarks/sweep` measures what it stands for.
double expected_microseconds(const Plan& plan, const Problem& problem);

}  // namespace needlefish::cuda
