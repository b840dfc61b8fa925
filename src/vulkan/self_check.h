// Finds out whether a driver runs the shaders correctly. Some do not.
#pragma once

#include <string>
#include <vector>

#include "vulkan/queue.h"

namespace needlefish::vulkan {

// Runs each kernel that the device would use on a small layer, and returns a line about each.
// Throws std::runtime_error if a result differs from the CPU's.
std::vector<std::string> self_check(Queue& queue);

}  // namespace needlefish::vulkan
