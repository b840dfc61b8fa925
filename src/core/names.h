// Names that a caller spells, read on behalf of an operation.
#pragma once

#include <string_view>

#include "needlefish/linear.h"

namespace needlefish {

// Works as the public parse_activation does, but starts its error with `operation`.
Activation parse_activation(std::string_view operation, std::string_view text);

// The inverse of to_string(DeviceFamily), for the families whose memory a tensor can be in.
DeviceFamily parse_device_family(std::string_view operation, std::string_view text);

}  // namespace needlefish
