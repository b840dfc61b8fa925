// Records a layer as up to three kinds of dispatch: one prepares x, one multiplies, and one adds
// the parts of K.
#pragma once

#include <cstdint>

#include "vulkan/call.h"
#include "vulkan/commands.h"

namespace needlefish::vulkan {

std::int64_t scratch_bytes(const Call& call, const DeviceTraits& device);

void record_linear(Commands& commands, const Call& call);

// Compiles the shader that multiplies, which record_linear would otherwise do on first use.
void compile_product(Pipelines& pipelines, const Call& call);

}  // namespace needlefish::vulkan
