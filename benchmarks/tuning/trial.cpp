#include "benchmarks/tuning/trial.h"

#include <algorithm>
#include <limits>
#include <map>
#include <regex>
#include <tuple>

#include "benchmarks/tuning/candidates.h"
#include "cuda/tuning/cost_model.h"

namespace needlefish::tuning {
namespace {

constexpr double kMostError = 3;  // Folding alone takes it to about 1.

Trial trial_of(const std::string& scheme, const Contest& contest) {
  Trial trial{scheme, contest.k, contest.problem};
  for (const cuda::Plan& plan : eligible_plans(contest.problem)) {
    trial.entries.push_back({.plan = plan, .is_eligible = true});
  }
  std::map<std::ptrdiff_t, int> counts;
  for (const Point& point : contest.points) {
    auto entry = std::ranges::find_if(
        trial.entries, [&](const Entry& each) { return are_alike(each.plan, point.plan); });
    if (entry == trial.entries.end()) entry = trial.entries.insert(entry, {point.plan});
    const int count = ++counts[entry - trial.entries.begin()];
    entry->microseconds += (point.microseconds - entry->microseconds) / count;
  }
  trial.least = std::numeric_limits<double>::infinity();
  for (const Entry& entry : trial.entries) {
    if (entry.is_timed()) trial.least = std::min(trial.least, entry.microseconds);
    trial.most = std::max(trial.most, entry.microseconds);
  }
  return trial;
}

}  // namespace

Trials trials_of(const Sweep& sweep) {
  Trials trials;
  // By whether it is held out, and then by scheme, N, K and M.
  std::map<std::tuple<bool, std::string, std::int64_t, std::int64_t, std::int64_t>, Contest> calls;
  for (const auto& [format, contests] : sweep.sections) {
    const std::string scheme = std::regex_replace(format.text, std::regex(" +held-out"), "");
    for (const auto& [k, problem, points] : contests) {
      Contest& call = calls[{format.is_held_out, scheme, problem.n, k, problem.m}];
      call.k = k;
      call.problem = problem;
      for (const Point& point : points) {
        if (point.error < kMostError) {
          call.points.push_back(point);
        } else {
          ++trials.wrong_points;
        }
      }
    }
  }
  for (const auto& [key, call] : calls) {
    Trial trial = trial_of(std::get<std::string>(key), call);
    if (std::ranges::count_if(trial.entries, &Entry::is_timed) < 2) continue;
    (std::get<bool>(key) ? trials.held_out : trials.fitted).push_back(std::move(trial));
  }
  return trials;
}

const Entry& choice_in(const Trial& trial, const cuda::CostConstants& costs) {
  const Entry* best = &trial.entries.front();
  double best_time = std::numeric_limits<double>::infinity();
  for (const Entry& entry : trial.entries) {
    if (!entry.is_eligible) break;
    const double time = cuda::expected_microseconds(entry.plan, trial.problem, costs);
    if (time < best_time) {
      best = &entry;
      best_time = time;
    }
  }
  return *best;
}

double regret_of(const Entry& entry, const Trial& trial) {
  return (entry.is_timed() ? entry.microseconds : trial.most) / trial.least - 1;
}

}  // namespace needlefish::tuning
