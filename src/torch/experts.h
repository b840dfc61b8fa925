// The tensors of a grouped call, as the library takes them.
#pragma once

#include <optional>

#include "torch/bound_rows.h"

namespace needlefish::binding {

// All but y. `rows` holds any copies.
GroupedCall bind_grouped(BoundRows& rows, const Tensor& packed, const Text& layout,
                         const Tensor& offsets, const OptionalTensor& bias,
                         const std::optional<Text>& activation, bool fast_accum,
                         const std::optional<TokenTensors>& tokens);

}  // namespace needlefish::binding
