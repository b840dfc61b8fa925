// Runs one layer on operands in the host's memory, for the self-check and the tests.
#pragma once

#include <optional>

#include "vulkan/queue.h"
#include "vulkan/tiling.h"

namespace needlefish::vulkan {

// The call's weight is packed for Vulkan, and its x is contiguous floats. It has no output_scale.
void run_from_host(Queue& queue, const needlefish::LinearCall& call,
                   const std::optional<Tiling>& tiling = {});

}  // namespace needlefish::vulkan
