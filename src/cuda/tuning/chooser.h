// Chooses how to run a call. Pure functions: nothing is timed, and no GPU is needed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/tuning/plan.h"

namespace needlefish::cuda {

// Past the first count of tokens that holds M, a tile only gets emptier.
int most_useful_tokens(const std::vector<layout::Tiling>& tilings, const Problem& problem);

// Swapped tilings have fewer counts of tokens, so theirs may be larger.
constexpr bool is_useful(const layout::Tiling& tiling, int most_useful_tokens) {
  const bool rounds_up = tiling.swaps && most_useful_tokens > layout::kWarpgroupRows;
  return tiling.tokens <=
         layout::round_up(most_useful_tokens, rounds_up ? layout::kWarpgroupRows : 1);
}

// K can be split into at most this many parts that meet in scratch memory.
int most_parts(const layout::Tiling& tiling, const Problem& problem);

// Cuts the problem into tiles of this tiling, with that many parts or else the quickest number.
Plan plan_with(const layout::Tiling& tiling, const Problem& problem, int parts);
Plan plan_with(const layout::Tiling& tiling, const Problem& problem);

// The plan that the cost model expects to be quickest.
Plan choose_plan(const Problem& problem);

// A configuration is a tiling, by name. Each runs any M, N and K.
std::vector<std::string> configurations(const Problem& problem);

// With that configuration or, if it is empty, the chosen one.
Plan plan_named(std::string_view configuration, const Problem& problem);

}  // namespace needlefish::cuda
