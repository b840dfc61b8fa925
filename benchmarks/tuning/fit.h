// Fits the cost model's constants to measured times.
#pragma once

#include <vector>

#include "benchmarks/tuning/trial.h"

namespace needlefish::tuning {

// First to the times, and then to the choices. A constant that no trial depends on keeps its value.
cuda::CostConstants fit_costs(const std::vector<Trial>& trials, const cuda::CostConstants& start);

}  // namespace needlefish::tuning
