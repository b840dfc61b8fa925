// The part of the cost model that depends on how a weight is decoded and scaled.
#pragma once

#include "cuda/tuning/cost_constants.h"
#include "layout/kernel_config.h"

namespace needlefish::cuda {

// The microseconds that one record of one strip takes, with all of a tile's tokens.
class RecordCost {
 public:
  RecordCost(const layout::Tiling& tiling, const layout::Operands& operands,
             const CostConstants& costs);

  // These are of each resource of a busy SM. `strips` is the mean width of its tiles.
  [[nodiscard]] double of_tensor_cores() const { return multiplying_; }
  [[nodiscard]] double of_schedulers() const;
  [[nodiscard]] double of_shared_memory(double strips) const;

  // A whole stage takes this long if a warpgroup, or a warp, has the SM to itself.
  [[nodiscard]] double of_lone_stage(double strips) const;

 private:
  [[nodiscard]] double of_mma_sync() const;
  [[nodiscard]] int passes() const;

  const layout::Tiling& tiling_;
  const layout::Operands& operands_;
  const CostConstants& costs_;
  double decoding_;
  double scaling_;
  double multiplying_;
};

}  // namespace needlefish::cuda
