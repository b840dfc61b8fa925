// Says how well the chooser does with some constants.
#pragma once

#include <string>
#include <vector>

#include "benchmarks/tuning/trial.h"

namespace needlefish::tuning {

struct Regret {
  int calls = 0;
  int untimed = 0;  // Calls whose choice was not timed.
  double mean = 0;
  double percentile_99 = 0;
  double worst = 0;
};

Regret regret_in(const std::vector<Trial>& trials, const cuda::CostConstants& costs);

// A table of regrets by scheme, and then the worst calls.
std::string report_of(const std::vector<Trial>& trials, const cuda::CostConstants& costs);

}  // namespace needlefish::tuning
