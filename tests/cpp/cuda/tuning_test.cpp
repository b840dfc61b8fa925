#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <random>
#include <sstream>
#include <string>

#include "benchmarks/tuning/candidates.h"
#include "benchmarks/tuning/constants_file.h"
#include "benchmarks/tuning/fit.h"
#include "benchmarks/tuning/least_squares.h"
#include "benchmarks/tuning/report.h"
#include "core/errors.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/cost_model.h"
#include "tests/cpp/support/support.h"

namespace needlefish::tuning {
namespace {

using testing_support::refuses;

Gpu gpu_named(const char* architecture) {
  return {cuda::architecture_named(architecture), 132, "Some GPU"};
}

Sweep list_of(const std::string& text, const char* architecture = "sm_90") {
  std::istringstream stream(text);
  return read_list(stream, gpu_named(architecture));
}

Sweep results_of(const std::string& text) {
  std::istringstream stream(text);
  return read_results(stream);
}

std::string random_calls(int count, std::mt19937& generator) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    const auto n = 256 * (4 + generator() % 100), k = 256 * (4 + generator() % 60);
    const auto m = 1 + generator() % (4U << i % 9);
    text += concatenate(n, " ", k, " ", m, " all\n");
  }
  return text;
}

// The times of all eligible plans on a GPU that had these constants, and 0.5% of noise.
std::string synthetic_results(const Sweep& list, const cuda::CostConstants& truth,
                              std::mt19937& generator) {
  std::uniform_real_distribution noise(0.995, 1.005);
  std::string text = lines_of(list.gpu);
  for (const auto& [format, contests] : list.sections) {
    text += line_of(format);
    for (const Contest& contest : contests) {
      for (const cuda::Plan& plan : eligible_plans(contest.problem)) {
        const double time = cuda::expected_microseconds(plan, contest.problem, truth);
        text += line_of(contest, {plan, time * noise(generator)});
      }
    }
  }
  return text;
}

TEST(Tuning, AFitRecoversTheRankingOfAnotherGpu) {
  for (const char* architecture : {"sm_90", "sm_80"}) {
    std::mt19937 generator(1);
    const cuda::CostConstants& start = cuda::costs_of(cuda::architecture_named(architecture));
    Values truth = values_of(start);
    for (double& value : truth) value *= generator() % 2 == 0 ? 2 : 0.5;
    std::string list = "scheme w4a16-g128\n" + random_calls(60, generator);
    list += "scheme w4a16-g128 held-out\n" + random_calls(60, generator);
    const Trials trials = trials_of(
        results_of(synthetic_results(list_of(list, architecture), costs_with(truth), generator)));

    const cuda::CostConstants fitted = fit_costs(trials.fitted, start);
    const Regret before = regret_in(trials.held_out, start);
    const Regret after = regret_in(trials.held_out, fitted);
    EXPECT_EQ(after.calls, 60);
    EXPECT_GT(before.mean, 0.005) << architecture;
    EXPECT_LT(after.mean, before.mean / 5) << architecture;
    EXPECT_EQ(fitted.marlin_factor, start.marlin_factor);
  }
}

TEST(Tuning, LeastSquaresFollowsACurvedValley) {
  const auto rosenbrock = [](const Vector& at) {
    return Vector{10 * (at[1] - at[0] * at[0]), 1 - at[0]};
  };
  const Vector least = least_squares(rosenbrock, {-1.2, 1}, 100);
  EXPECT_NEAR(least[0], 1, 1e-6);
  EXPECT_NEAR(least[1], 1, 1e-6);
}

TEST(Tuning, ATrialChoosesAsTheChooserDoes) {
  std::mt19937 generator(2);
  std::mt19937 noise(3);  // Apart, so that the calls do not depend on the number of plans.
  for (const char* architecture : {"sm_90", "sm_86"}) {
    for (const char* scheme : {"w4a16-g128", "w4afp8-g128", "wfp8afp8-b128x128-ag128 experts=8"}) {
      const Sweep list =
          list_of(concatenate("scheme ", scheme, "\n", random_calls(54, generator)), architecture);
      const cuda::CostConstants& costs = cuda::costs_of(list.gpu.architecture);
      const Trials trials = trials_of(results_of(synthetic_results(list, costs, noise)));
      EXPECT_GT(trials.fitted.size(), 18) << scheme;
      for (const Trial& trial : trials.fitted) {
        const Entry& choice = choice_in(trial, costs);
        EXPECT_TRUE(are_alike(choice.plan, cuda::choose_plan(trial.problem)))
            << scheme << " at M=" << trial.problem.m;
      }
    }
  }
}

TEST(Tuning, RegretIsOfMeanTimesOfRightResults) {
  const Sweep list = list_of("scheme w8a8\n4096 4096 64 all\n");
  const Contest& contest = list.sections.at(0).contests.at(0);
  const cuda::Plan chosen = cuda::choose_plan(contest.problem);
  std::vector<cuda::Plan> others = eligible_plans(contest.problem);
  std::erase_if(others, [&](const cuda::Plan& plan) { return are_alike(plan, chosen); });
  const std::string rivals = lines_of(list.gpu) + "scheme w8a8\n" +
                             line_of(contest, {others[0], 10}) + line_of(contest, {others[1], 15}) +
                             line_of(contest, {others[2], 1, std::nan("")});
  const cuda::CostConstants& costs = cuda::costs_of(list.gpu.architecture);

  const Trials timed = trials_of(results_of(rivals + line_of(contest, {chosen, 11}) +
                                            "scheme w8a8\n" + line_of(contest, {chosen, 13})));
  EXPECT_EQ(timed.wrong_points, 1);
  EXPECT_NEAR(regret_in(timed.fitted, costs).worst, 0.2, 1e-9);
  EXPECT_NE(report_of(timed.fitted, costs).find("20.0% for w8a8, 4096 x 4096 at M=64"),
            std::string::npos);

  const Regret untimed = regret_in(trials_of(results_of(rivals)).fitted, costs);
  EXPECT_EQ(untimed.untimed, 1);
  EXPECT_NEAR(untimed.mean, 0.5, 1e-9);
}

TEST(Tuning, BadLinesAreRefusedByNumber) {
  const std::string gpu = lines_of(gpu_named("sm_90"));
  EXPECT_TRUE(refuses([] { list_of("64 128 1 all"); }, {"line 1", "a scheme line"}));
  EXPECT_TRUE(refuses([] { list_of("\nscheme w8a8 quick"); }, {"line 2", "experts=E", "quick"}));
  EXPECT_TRUE(refuses([] { list_of("scheme w8a8 experts=0"); }, {"experts=0"}));
  EXPECT_TRUE(refuses([] { list_of("scheme w8a8\n64 128 0 all"); }, {"positive N, K and M"}));
  EXPECT_TRUE(refuses([] { list_of("scheme w8a8\n64 128 1 best"); }, {"all, chosen"}));
  EXPECT_TRUE(refuses([] { list_of("scheme w8a8\n64 128 1 wgmma 16 1"); }, {"12 numbers"}));
  EXPECT_TRUE(refuses([] { results_of("scheme w8a8\n64 128 1 all"); }, {"a gpu line"}));
  EXPECT_TRUE(refuses([&] { results_of(gpu + lines_of(gpu_named("sm_80"))); }, {"one GPU"}));
  EXPECT_TRUE(
      refuses([&] { results_of(gpu + "scheme w8a8\n64 128 1 mma 16 4 1 1 2 3 0 1 0 0 1 0"); },
              {"line 4", "microseconds"}));
}

TEST(Tuning, RewritesOnlyTheConstantsOfItsGpu) {
  const std::string text =
      (std::ostringstream() << std::ifstream(NEEDLEFISH_FITTED_COSTS).rdbuf()).str();
  const std::size_t portable = text.rfind("// Fitted on");
  cuda::CostConstants costs = cuda::costs_of(gpu_named("sm_86").architecture);
  costs.mma_launch_us = 123.456;
  const std::string changed = with_constants(text, gpu_named("sm_86"), costs);
  EXPECT_EQ(changed.substr(0, portable), text.substr(0, portable));
  EXPECT_EQ(changed.find("// Fitted on Some GPU, as sm_86.\n"), portable);
  EXPECT_NE(changed.find(" .mma_launch_us = 123.5,\n", portable), std::string::npos);

  const Gpu hopper = gpu_named("sm_90");
  const std::string other = with_constants(text, hopper, costs);
  EXPECT_TRUE(other.ends_with(text.substr(portable)));
  EXPECT_LT(other.find(" .mma_launch_us = 123.5,\n"), other.rfind("// Fitted on"));

  std::string lacking = text;
  lacking.erase(lacking.find(".mma_launch_us"), std::string(".mma_launch_us =").size());
  EXPECT_TRUE(refuses([&] { with_constants(lacking, hopper, costs); }, {"must set all"}));
  EXPECT_TRUE(refuses([&] { with_constants("", hopper, costs); }, {"kHopperCosts"}));
}

}  // namespace
}  // namespace needlefish::tuning
