// The operands of one `linear`, checked, and what the call borrows from PyTorch.
#pragma once

#include <cstdint>
#include <optional>

#include "needlefish/linear.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// Owns any copies and scratch that the call needs. Those may be freed as soon as the work is
// queued: PyTorch's allocator reuses them only for later work on the same stream.
class BoundLinear {
 public:
  BoundLinear(Tensor x, const Tensor& packed, const Text& layout, std::optional<Tensor> bias,
              const std::optional<Text>& activation);
  BoundLinear(const BoundLinear&) = delete;  // The context points back here.
  BoundLinear& operator=(const BoundLinear&) = delete;

  LinearCall call;  // Complete but for y.
  Context context;

 private:
  Tensor x_;
  std::optional<Tensor> bias_;
  std::optional<Tensor> scratch_;
};

}  // namespace needlefish::binding
