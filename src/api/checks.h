// The checks that all back ends share. Each error starts with the name of the `operation`.
#pragma once

#include <string_view>

#include "needlefish/linear.h"
#include "needlefish/packed_weight.h"

namespace needlefish {

void check_layout(std::string_view operation, const PackedLayout& layout);

// The layout, and the size and alignment of the bytes.
void check_packed(std::string_view operation, const PackedView& packed);

// All that linear() checks. After it, a call with at least one row may go to its back end.
void check_linear(const LinearCall& call, const Context& context);

}  // namespace needlefish
