// Names that a caller spells, read on behalf of an operation.
#pragma once

#include <string_view>

#include "needlefish/linear.h"

namespace needlefish {

// As the public one, with `operation` at the head of its error.
Activation parse_activation(std::string_view operation, std::string_view text);

}  // namespace needlefish
