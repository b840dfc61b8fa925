// For one group of weights: the choice of a scale and a zero point, and the nearest codes.
#pragma once

#include <cstdint>
#include <span>

#include "needlefish/quantized_weight.h"

namespace needlefish {

struct Extent {
  float lowest;
  float highest;
};

// `values` are finite, and there is at least one.
Extent find_extent(std::span<const float> values);

// Codes stand for (value(code) - zero_point) * step + minimum.
struct Grid {
  float scale;  // As it is stored.
  float step;   // The scale, after any channel scale.
  float zero_point;
  float minimum = 0;
};

// What divides the scales of an nvfp4 weight, so that its largest becomes the largest E4M3.
float nvfp4_divisor(Extent whole_weight);

// `divisor` is nvfp4's, and is otherwise unused.
Grid choose_grid(Extent extent, const WeightInfo& info, float divisor);

// The same for all the groups of one superblock, whose scales and minimums must share factors.
void choose_superblock_grids(std::span<const Extent> extents, const WeightInfo& info,
                             std::span<Grid> grids);

// Uses no code that stands for a magnitude above `limit`.
void encode(std::span<const float> values, Grid grid, WeightElement element, double limit,
            std::span<std::uint8_t> codes);

}  // namespace needlefish
