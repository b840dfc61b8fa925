// A sweep's times beside the plans that the chooser has, and how well constants choose among them.
#pragma once

#include <string>
#include <vector>

#include "benchmarks/tuning/sweep_file.h"
#include "cuda/tuning/cost_constants.h"

namespace needlefish::tuning {

struct Entry {
  cuda::Plan plan;
  double microseconds = 0;  // The mean, if it was timed more than once. 0 if it was not timed.
  bool is_eligible = false;

  [[nodiscard]] bool is_timed() const { return microseconds > 0; }
};

// One call.
struct Trial {
  std::string scheme;  // With its options, but for "held-out".
  std::int64_t k = 0;
  cuda::Problem problem;
  std::vector<Entry> entries;  // The eligible ones come first, in the chooser's order.
  double least = 0;            // Of the times.
  double most = 0;
};

struct Trials {
  std::vector<Trial> fitted;
  std::vector<Trial> held_out;
  int wrong_points = 0;  // These are left out.
};

// Leaves out calls with only one time.
Trials trials_of(const Sweep& sweep);

// What choose_plan() would take, with these constants.
const Entry& choice_in(const Trial& trial, const cuda::CostConstants& costs);

// How much longer than the best it takes, as a share. A plan that was not timed is taken to be as
// slow as the slowest that was.
double regret_of(const Entry& entry, const Trial& trial);

}  // namespace needlefish::tuning
