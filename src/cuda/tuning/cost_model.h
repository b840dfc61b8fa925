// How long a plan will take on a GPU.
#pragma once

#include "cuda/tuning/cost_constants.h"
#include "cuda/tuning/plan.h"

namespace needlefish::cuda {

// A cluster lies within one GPC, so clusters of more blocks than this leave some SMs unused.
inline constexpr int kLargestEvenCluster = 2;

// The runs of at most `tokens` rows that the problem's experts have, if rows go to them at random.
std::int64_t likely_runs(const Problem& problem, int tokens);

// Hopper has its own. All other GPUs run the same loops, and share theirs.
const CostConstants& costs_of(const Architecture& architecture);

// Good for ranking plans. `benchmarks/sweep` measures what it stands for.
double expected_microseconds(const Plan& plan, const Problem& problem);
double expected_microseconds(const Plan& plan, const Problem& problem, const CostConstants& costs);

}  // namespace needlefish::cuda
