// The classes of needlefish/vulkan.h.
#include "core/errors.h"
#include "needlefish/vulkan.h"
#include "vulkan/linear.h"
#include "vulkan/self_check.h"

namespace needlefish::vulkan {

Kernels::Kernels(const Device& device) : pipelines_(std::make_unique<Pipelines>(device)) {}

Kernels::~Kernels() = default;

VkDeviceSize Kernels::scratch_bytes(const LinearCall& call) const {
  return vulkan::scratch_bytes({call}, pipelines_->driver.traits);
}

void Kernels::self_check(VkQueue queue, std::uint32_t queue_family) {
  require(queue != VK_NULL_HANDLE, "self_check: it needs a queue, got a null one");
  Queue borrowed(*pipelines_, queue, queue_family);
  vulkan::self_check(borrowed);
}

Recorder::Recorder(Kernels& kernels, VkCommandBuffer command_buffer)
    : commands_(std::make_unique<Commands>(*kernels.pipelines_, command_buffer)) {
  require(command_buffer != VK_NULL_HANDLE, "Recorder: it needs a command buffer, got a null one");
}

Recorder::~Recorder() = default;

void Recorder::linear(const LinearCall& call) { record_linear(*commands_, {call}); }

}  // namespace needlefish::vulkan
