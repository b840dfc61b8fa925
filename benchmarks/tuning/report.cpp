#include "benchmarks/tuning/report.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>
#include <sstream>

#include "core/errors.h"
#include "cuda/tuning/tilings.h"

namespace needlefish::tuning {
namespace {

constexpr int kWorstCallsShown = 5;
constexpr int kSchemeWidth = 40;
constexpr int kCellWidth = 9;

template <class... Cells>
void print_row(std::ostream& text, const std::string& scheme, Cells... cells) {
  text << "  " << std::left << std::setw(kSchemeWidth) << scheme << std::right;
  ((text << std::setw(kCellWidth) << cells), ...);
  text << '\n';
}

void print_regret(std::ostream& text, const std::string& scheme, const Regret& regret) {
  print_row(text, scheme, regret.calls, regret.untimed, 100 * regret.mean,
            100 * regret.percentile_99, 100 * regret.worst);
}

std::string name_of(const Entry& entry) {
  return concatenate(cuda::name_of(entry.plan.tiling),
                     entry.plan.parts > 1 ? concatenate(" in ", entry.plan.parts, " parts") : "",
                     entry.is_timed() ? "" : " (not timed)",
                     entry.is_eligible ? "" : " (not eligible)");
}

void print_miss(std::ostream& text, const Trial& trial, const Entry& choice) {
  const auto best = std::ranges::find(trial.entries, trial.least, &Entry::microseconds);
  text << "  " << 100 * regret_of(choice, trial) << "% for " << trial.scheme << ", "
       << trial.problem.n << " x " << trial.k << " at M=" << trial.problem.m << ": "
       << name_of(choice) << ", where " << name_of(*best) << " takes " << trial.least << " us\n";
}

}  // namespace

Regret regret_in(const std::vector<Trial>& trials, const cuda::CostConstants& costs) {
  if (trials.empty()) return {};
  Regret regret{.calls = static_cast<int>(trials.size())};
  std::vector<double> all;
  for (const Trial& trial : trials) {
    const Entry& choice = choice_in(trial, costs);
    regret.untimed += choice.is_timed() ? 0 : 1;
    all.push_back(regret_of(choice, trial));
  }
  std::ranges::sort(all);
  regret.mean = std::reduce(all.begin(), all.end()) / regret.calls;
  regret.percentile_99 = all[all.size() * 99 / 100];
  regret.worst = all.back();
  return regret;
}

std::string report_of(const std::vector<Trial>& trials, const cuda::CostConstants& costs) {
  std::map<std::string, std::vector<Trial>> by_scheme;
  std::multimap<double, const Trial*, std::greater<>> by_regret;
  for (const Trial& trial : trials) {
    by_scheme[trial.scheme].push_back(trial);
    by_regret.emplace(regret_of(choice_in(trial, costs), trial), &trial);
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(1);
  print_row(text, "Regret, in %", "calls", "untimed", "mean", "99th", "worst");
  for (const auto& [scheme, own] : by_scheme) print_regret(text, scheme, regret_in(own, costs));
  print_regret(text, "all", regret_in(trials, costs));
  for (int shown = 0; const auto& [regret, trial] : by_regret) {
    if (regret == 0 || ++shown > kWorstCallsShown) break;
    print_miss(text, *trial, choice_in(*trial, costs));
  }
  return text.str();
}

}  // namespace needlefish::tuning
