#include "benchmarks/tuning/constants_file.h"

#include <sstream>

#include "core/errors.h"

namespace needlefish::tuning {
namespace {

double to_four_digits(double value) {
  std::ostringstream text;
  text.precision(4);
  text << value;
  return std::stod(text.str());
}

}  // namespace

cuda::CostConstants rounded(const cuda::CostConstants& costs) {
  Values values = values_of(costs);
  for (double& value : values) value = to_four_digits(value);
  return costs_with(values);
}

std::string with_constants(const std::string& text, const Gpu& gpu,
                           const cuda::CostConstants& costs) {
  const std::string set = gpu.architecture.is_hopper() ? "kHopperCosts{" : "kPortableCosts{";
  const std::size_t begin = text.find(set), end = text.find("};", begin);
  const std::size_t note = text.rfind("// Fitted on ", begin);
  require(end != std::string::npos && note != std::string::npos, "the file of constants must have ",
          set, "}, after a line that says what it was fitted on");
  std::string result = concatenate(text.substr(0, note), "// Fitted on ", gpu.name, ", as sm_",
                                   gpu.architecture.capability, ".");
  // C++ keeps the names in the order of the struct, so a full set needs no other key.
  std::size_t done = text.find('\n', note);
  for (const double value : values_of(costs)) {
    const std::size_t equals = text.find("= ", done);
    require(equals < end, set, "} must set all ", kConstants, " constants");
    result += concatenate(text.substr(done, equals - done), "= ", to_four_digits(value));
    done = text.find(',', equals);
  }
  return result + text.substr(done);
}

}  // namespace needlefish::tuning
