// The operands of a linear call, checked.
#pragma once

#include <optional>
#include <string_view>

#include "needlefish/linear.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {

// The tensors must outlive it.
struct BoundCall {
  BoundCall(std::string_view operation, const Tensor& x, const Tensor& packed, const Text& layout,
            const std::optional<TokenTensors>& tokens = std::nullopt);

  // After these two, `call` is complete.
  void bind_options(const OptionalTensor& bias, const std::optional<Text>& activation,
                    bool fast_accum);
  Tensor allocate_y(ScalarType type);

  BoundRows rows;
  LinearCall call;
};

}  // namespace needlefish::binding
