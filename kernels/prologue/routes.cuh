// Finds the row that a token's choice of an expert has in both layers of a block.
#pragma once

#include "kernels/ptx/common.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

// These stand for the row of a choice whose expert is not here, or whose index is out of range.
inline constexpr int kElsewhere = -1;
inline constexpr int kBadIndex = -2;

// The row is the expert's first, plus the place that route() gave the choice among that expert's.
NEEDLEFISH_DEVICE int row_of_choice(const Routes& routes, int choice) {
  const i64 expert = routes.indices[choice];
  if (expert == kElsewhere || expert == routes.experts) return kElsewhere;
  if (expert < 0 || expert > routes.experts) return kBadIndex;
  return routes.places[choice] + (expert > 0 ? routes.offsets[expert - 1] : 0);
}

}  // namespace needlefish::kernels
