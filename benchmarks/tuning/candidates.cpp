#include "benchmarks/tuning/candidates.h"

#include <algorithm>

#include "cuda/tuning/chooser.h"
#include "cuda/tuning/cost_model.h"
#include "cuda/tuning/tilings.h"

namespace needlefish::tuning {
namespace {

constexpr double kHopelessRatio = 1.6;  // To the least expected time.
// A long call has fewer plans timed. Its model is the simplest, and its points cost the most.
constexpr double kContestMicroseconds = 6000;
constexpr int kFewestPlans = 10;
constexpr int kMostPlans = 22;

void add_plans(const layout::Tiling& tiling, const cuda::Problem& problem,
               std::vector<cuda::Plan>& plans) {
  for (int parts = 1; parts <= cuda::most_parts(tiling, problem); ++parts) {
    plans.push_back(cuda::plan_with(tiling, problem, parts));
  }
}

// Whether it is the smallest of its kind that holds M. Some kinds have few counts of tokens.
bool is_next_of_its_kind(const layout::Tiling& tiling, const std::vector<layout::Tiling>& tilings,
                         const cuda::Problem& problem) {
  return std::ranges::none_of(tilings, [&](const layout::Tiling& other) {
    return other.loop == tiling.loop && other.swaps == tiling.swaps && other.tokens >= problem.m &&
           other.tokens < tiling.tokens;
  });
}

}  // namespace

std::vector<cuda::Plan> eligible_plans(const cuda::Problem& problem) {
  const auto tilings = cuda::tilings_for(problem.operands, problem.architecture);
  const int most_tokens = cuda::most_useful_tokens(tilings, problem);
  std::vector<cuda::Plan> plans;
  for (const layout::Tiling& tiling : tilings) {
    if (cuda::is_useful(tiling, most_tokens)) add_plans(tiling, problem, plans);
  }
  return plans;
}

std::vector<cuda::Plan> plans_worth_timing(const cuda::Problem& problem) {
  const auto tilings = cuda::tilings_for(problem.operands, problem.architecture);
  const int most_tokens = cuda::most_useful_tokens(tilings, problem);
  std::vector<cuda::Plan> plans = eligible_plans(problem);
  for (const layout::Tiling& tiling : tilings) {
    if (!cuda::is_useful(tiling, most_tokens) && tiling.tokens <= 2 * most_tokens &&
        is_next_of_its_kind(tiling, tilings, problem)) {
      add_plans(tiling, problem, plans);
    }
  }
  const auto expected = [&](const cuda::Plan& plan) {
    return cuda::expected_microseconds(plan, problem);
  };
  std::ranges::stable_sort(plans, {}, expected);
  const double least = expected(plans.front());
  std::erase_if(plans,
                [&](const cuda::Plan& plan) { return expected(plan) > kHopelessRatio * least; });
  const int most =
      std::clamp(static_cast<int>(kContestMicroseconds / least), kFewestPlans, kMostPlans);
  if (std::ssize(plans) > most) plans.resize(most);
  return plans;
}

}  // namespace needlefish::tuning
