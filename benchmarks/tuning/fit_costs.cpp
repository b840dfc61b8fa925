// `fit_costs [src/cuda/tuning/fitted_costs.h] < results` reports how well the chooser does on a
// sweep. Given that file, it then fits the constants, rewrites them there, and reports again.
#include <fstream>
#include <iostream>
#include <sstream>

#include "benchmarks/tuning/constants_file.h"
#include "benchmarks/tuning/fit.h"
#include "benchmarks/tuning/report.h"
#include "core/errors.h"
#include "cuda/tuning/cost_model.h"

namespace {

using namespace needlefish;
using namespace needlefish::tuning;

void report(const char* when, const Trials& trials, const cuda::CostConstants& costs) {
  std::cout << when << ", on the shapes to fit:\n" << report_of(trials.fitted, costs);
  if (!trials.held_out.empty()) {
    std::cout << when << ", on the shapes held out:\n" << report_of(trials.held_out, costs);
  }
  std::cout.flush();
}

std::string read_file(const char* path) {
  const std::ifstream file(path);
  require(file.is_open(), "cannot read ", Quoted{path});
  return (std::ostringstream() << file.rdbuf()).str();
}

void write_file(const char* path, const std::string& text) {
  std::ofstream file(path);
  require(!(file << text).flush().fail(), "cannot write ", Quoted{path});
}

}  // namespace

int main(int count, char** arguments) try {
  require(count <= 2, "usage: fit_costs [src/cuda/tuning/fitted_costs.h] < results");
  const Sweep sweep = read_results(std::cin);
  const Trials trials = trials_of(sweep);
  if (trials.wrong_points > 0) {
    std::cout << trials.wrong_points << " points gave wrong results, and are left out.\n";
  }
  const cuda::CostConstants& start = cuda::costs_of(sweep.gpu.architecture);
  require(!trials.fitted.empty(), "the results must have a call to fit, with two timed plans");
  if (count == 1) {
    report("As built", trials, start);
    return 0;
  }
  // The wrong file is refused before the fit.
  const std::string text = with_constants(read_file(arguments[1]), sweep.gpu, start);
  report("Before", trials, start);
  const cuda::CostConstants fitted = fit_costs(trials.fitted, start);
  report("After", trials, fitted);
  write_file(arguments[1], with_constants(text, sweep.gpu, fitted));
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
