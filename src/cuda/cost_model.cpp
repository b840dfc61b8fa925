#include "cuda/cost_model.h"

#include <algorithm>
#include <cmath>

namespace needlefish::cuda {
double expected_microseconds(const Plan& plan, const Problem& problem) {
  const layout::Tiling& t = plan.tiling;
  const bool W = t.loop == layout::MainLoop::kWgmma;
  const double us = problem.multiprocessors * (t.cluster <= 2 ? 1 : .9), c = t.cluster,
               R = problem.strip_records, rec = record_bytes(problem.format);
  const double q = std::ceil(tile_count(plan.grid) * c / us), bs = band_slabs(t) / 4.;
  const double load = (q * plan.grid.narrow_width +
                       std::ceil(plan.grid.wide_columns * plan.grid.token_tiles * c / us)) *
                      bs;
  const double rounds = std::ceil(q / t.blocks_per_sm), Rb = std::ceil(R / c),
               steps = std::ceil(Rb / t.slices), rows = std::min<double>(t.tokens, problem.m);
  const double strips = std::ceil(problem.n / 64.), ch = std::ceil(t.tokens / 8.);
  const double dram = strips * R * rec / 3.76e6,
               math = load * Rb *
                      (W ? t.tokens * .00167 + .0723
                         : .06 + .0222 * ch * (t.loop == layout::MainLoop::kMma ? 1.2 : 1));
  const double l2 =
      R * plan.grid.token_tiles * (strips * rec + plan.grid.columns * rows * 256 * 1) / 16.5e6;
  const double one = W ? .171 : .05 + .09 * bs * std::min(ch, 8.),
               ser = rounds * steps * std::max(one, (.622 + one) / t.stages);
  const bool split = k_splits(t) > 1;
  return std::cbrt(dram * dram * dram + math * math * math + l2 * l2 * l2 + ser * ser * ser) + 2.1 +
         (c > 1) * .185 + (rounds - 1) * (W ? split * 1.5 : .19) +
         split * load * t.slices * ch * 2048 / (c > 1 ? 30000 : 110000) +
         t.slices *
             ((plan.grid.narrow_width + (plan.grid.wide_columns > 0)) * bs * rec +
              (W ? t.tokens : rows) * 256) /
             113000 +
         .45 * one + (t.tokens > 128) * math * .07;
}
}  // namespace needlefish::cuda
