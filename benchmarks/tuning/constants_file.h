// The constants as an array, and as the text of src/cuda/tuning/fitted_costs.h.
#pragma once

#include <array>
#include <bit>
#include <string>

#include "benchmarks/tuning/sweep_file.h"
#include "cuda/tuning/cost_constants.h"

namespace needlefish::tuning {

inline constexpr int kConstants = sizeof(cuda::CostConstants) / sizeof(double);
using Values = std::array<double, kConstants>;

constexpr Values values_of(const cuda::CostConstants& costs) {
  return std::bit_cast<Values>(costs);
}

constexpr cuda::CostConstants costs_with(const Values& values) {
  return std::bit_cast<cuda::CostConstants>(values);
}

// As the file will have them.
cuda::CostConstants rounded(const cuda::CostConstants& costs);

// Replaces the set that this GPU uses. Throws std::invalid_argument if `text` lacks any of it.
std::string with_constants(const std::string& text, const Gpu& gpu,
                           const cuda::CostConstants& costs);

}  // namespace needlefish::tuning
