#include "benchmarks/tuning/fit.h"

#include <algorithm>
#include <cmath>

#include "benchmarks/tuning/constants_file.h"
#include "benchmarks/tuning/least_squares.h"
#include "cuda/tuning/cost_model.h"

namespace needlefish::tuning {
namespace {

// Errors and regrets are shares of a time, and parameters are logarithms of a constant's change.
constexpr double kOutlier = 0.04;   // Beyond this, an error counts by its size and not its square.
constexpr double kNearBest = 0.15;  // A plan that is this much slower than the best counts half.
constexpr double kLevelWeight = 1.5;  // Of an error that all the plans of a call share.
// For each call. The model's errors are not noise, so more calls do not earn larger changes.
constexpr double kChangeWeight = 0.013;
constexpr double kRegretWeight = 4;
constexpr double kLargeRegret = 0.03;  // Beyond this, a regret counts by its square.
constexpr int kMostSteps = 20;

// A soft choice is e times less likely to take a plan that seems slower by this share.
constexpr std::array kSoftnesses{0.015, 0.007};
constexpr double kHopeless = 1.5;  // To the least expected time. No later step could choose it.

// Its square is the pseudo-Huber loss.
double robust(double error) {
  return error * std::sqrt(2 / (1 + std::sqrt(1 + error * error / (kOutlier * kOutlier))));
}

double weight_of(const Entry& entry, const Trial& trial) {
  if (!entry.is_timed()) return 0;
  const double distance = regret_of(entry, trial) / kNearBest;
  return 1 / (1 + distance * distance);
}

// A ranking needs only the ratios of the times within a call.
void add_errors(const Trial& trial, const Vector& expected, Vector& residuals) {
  const std::size_t first = residuals.size();
  double sum = 0, weights = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const Entry& entry = trial.entries[i];
    if (!entry.is_timed()) continue;
    residuals.push_back(std::log(expected[i] / entry.microseconds));
    sum += weight_of(entry, trial) * residuals.back();
    weights += weight_of(entry, trial);
  }
  const double level = sum / weights;
  for (std::size_t i = first; const Entry& entry : trial.entries) {
    if (!entry.is_timed()) continue;
    residuals[i] = std::sqrt(weight_of(entry, trial)) * robust(residuals[i] - level);
    ++i;
  }
  residuals.push_back(kLevelWeight * robust(level));
}

// The regret of a choice has no slope, but that of a soft one has.
void add_regret(const Trial& trial, const Vector& expected, double softness, Vector& residuals) {
  const auto eligible = std::ranges::count_if(trial.entries, &Entry::is_eligible);
  const double least = *std::min_element(expected.begin(), expected.begin() + eligible);
  double loss = 0, chances = 0;
  for (std::ptrdiff_t i = 0; i < eligible; ++i) {
    const double chance = std::exp((1 - expected[i] / least) / softness);
    const double regret = regret_of(trial.entries[i], trial);
    loss += chance * regret * (kLargeRegret + regret);
    chances += chance;
  }
  residuals.push_back(kRegretWeight * std::sqrt(loss / chances));
}

// Most plans were not timed because they are far too slow, and would only slow the fit.
std::vector<Trial> without_hopeless(std::vector<Trial> trials, const cuda::CostConstants& costs,
                                    double ratio) {
  for (Trial& trial : trials) {
    const auto expected = [&](const Entry& entry) {
      return cuda::expected_microseconds(entry.plan, trial.problem, costs);
    };
    const double limit = ratio * expected(choice_in(trial, costs));
    std::erase_if(trial.entries,
                  [&](const Entry& entry) { return !entry.is_timed() && expected(entry) > limit; });
  }
  return trials;
}

}  // namespace

cuda::CostConstants fit_costs(const std::vector<Trial>& trials, const cuda::CostConstants& start) {
  const auto costs_at = [&](const Vector& changes) {
    Values values = values_of(start);
    for (int i = 0; i < kConstants; ++i) values[i] *= std::exp(changes[i]);
    return costs_with(values);
  };
  const double change_weight = kChangeWeight * std::sqrt(trials.size());
  // With a softness of 0, it fits only the times.
  const auto improve = [&](const Vector& from, double softness) {
    const auto in_play = without_hopeless(trials, costs_at(from), softness > 0 ? kHopeless : 0);
    const auto residuals_at = [&](const Vector& changes) {
      const cuda::CostConstants costs = costs_at(changes);
      Vector residuals, expected;
      for (const Trial& trial : in_play) {
        expected.clear();
        for (const Entry& entry : trial.entries) {
          expected.push_back(cuda::expected_microseconds(entry.plan, trial.problem, costs));
        }
        add_errors(trial, expected, residuals);
        if (softness > 0) add_regret(trial, expected, softness, residuals);
      }
      for (const double change : changes) residuals.push_back(change_weight * change);
      return residuals;
    };
    return least_squares(residuals_at, from, kMostSteps);
  };
  Vector changes = improve(Vector(kConstants), 0);
  for (const double softness : kSoftnesses) changes = improve(changes, softness);
  return rounded(costs_at(changes));
}

}  // namespace needlefish::tuning
