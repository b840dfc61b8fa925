// The inner loop of calibration. It rounds a few neighbouring weights one after another, each
// making up for the errors before it, on several grids, and keeps the grid that loses least.
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/context.h"
#include "needlefish/elements.h"

namespace needlefish {

// A tile is some rows by some columns of a weight. Each of its rows gets one grid.
struct Tiles {
  std::int64_t count;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t grids;  // How many each row tries.

  std::span<const float> targets;  // [count, rows, columns]
  std::span<const bool> keep;      // The same shape, or empty. Where it is false, a weight is 0.
  // With a row's errors e, its loss is the sum over j of
  // pivots[j] * (e[j] + the sum over k > j of feedback[j, k] * e[k])².
  std::span<const float> pivots;       // [count, columns]
  std::span<const float> feedback;     // [count, columns, columns], or empty for zeros.
  std::span<const float> steps;        // [count, rows, grids]. None is zero.
  std::span<const float> zero_points;  // [count, rows, grids]
};

// Rounds each row from its last column to its first. A weight becomes (value - zero point) * step.
// `values` is [count, rows, columns], and gets the values of the codes. `choices` is [count, rows],
// and gets the index of the first of the best grids.
void round_tiles(WeightElement element, const Tiles& tiles, std::span<float> values,
                 std::span<std::int64_t> choices, const ParallelFor& parallel_for);

}  // namespace needlefish
