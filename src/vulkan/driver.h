// A device's functions and properties. Nothing here links the loader.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "needlefish/vulkan.h"
#include "vulkan/device_traits.h"

// clang-format off
#define NEEDLEFISH_VULKAN_DEVICE_FUNCTIONS(X)                                                   \
  X(vkAllocateCommandBuffers) X(vkAllocateDescriptorSets) X(vkAllocateMemory)                   \
  X(vkBeginCommandBuffer) X(vkBindBufferMemory) X(vkCmdBindDescriptorSets) X(vkCmdBindPipeline) \
  X(vkCmdCopyBuffer) X(vkCmdDispatch) X(vkCmdPipelineBarrier) X(vkCmdPushConstants)             \
  X(vkCreateBuffer) X(vkCreateCommandPool) X(vkCreateComputePipelines)                          \
  X(vkCreateDescriptorPool) X(vkCreateDescriptorSetLayout) X(vkCreateFence)                     \
  X(vkCreatePipelineLayout) X(vkCreateShaderModule) X(vkDestroyBuffer) X(vkDestroyCommandPool)  \
  X(vkDestroyDescriptorPool) X(vkDestroyDescriptorSetLayout) X(vkDestroyFence)                  \
  X(vkDestroyPipeline) X(vkDestroyPipelineLayout) X(vkDestroyShaderModule)                      \
  X(vkEndCommandBuffer) X(vkFreeMemory) X(vkGetBufferMemoryRequirements) X(vkMapMemory)         \
  X(vkQueueSubmit) X(vkResetCommandPool) X(vkResetFences) X(vkUpdateDescriptorSets)             \
  X(vkWaitForFences)
// clang-format on

// The function of an instance, or of the loader if `instance` is null. `lent` is a Device.
#define NEEDLEFISH_VULKAN_FUNCTION(lent, name) \
  reinterpret_cast<PFN_##name>(::needlefish::vulkan::find_function(lent, #name))

namespace needlefish::vulkan {

// Throws std::runtime_error unless the result is VK_SUCCESS.
void check(VkResult result, std::string_view action);

bool has_extension(std::span<const VkExtensionProperties> offered, std::string_view name);

DeviceKind kind_of(const VkPhysicalDeviceProperties& device);

PFN_vkVoidFunction find_function(const Device& device, const char* name);

// Vulkan's way to get a list: list(&count, nullptr), and then list(&count, items).
template <typename Item>
std::vector<Item> enumerate(const auto& list, const Item& blank = {}) {
  std::uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Item> items(count, blank);
  list(&count, items.data());
  items.resize(count);
  return items;
}

// An object of a device, which is destroyed with this.
template <typename Handle>
class Owned {
 public:
  using Destroy = void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned() = default;
  Owned(VkDevice device, Handle handle, Destroy destroy)
      : device_(device), handle_(handle), destroy_(destroy) {}
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(handle_, other.handle_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Owned() {
    if (destroy_ != nullptr) destroy_(device_, handle_, nullptr);
  }

  [[nodiscard]] const Handle& get() const { return handle_; }

 private:
  VkDevice device_ = VK_NULL_HANDLE;
  Handle handle_ = VK_NULL_HANDLE;
  Destroy destroy_ = nullptr;
};

struct Driver {
  // Throws if the device lacks something that the shaders need.
  explicit Driver(const Device& lent);

  template <typename Info, typename Handle>
  Owned<Handle> create(VkResult(VKAPI_PTR* make)(VkDevice, const Info*,
                                                 const VkAllocationCallbacks*, Handle*),
                       typename Owned<Handle>::Destroy destroy, const Info& info,
                       std::string_view action) const {
    Handle handle = VK_NULL_HANDLE;
    check(make(device, &info, nullptr, &handle), action);
    return {device, handle, destroy};
  }

  VkDevice device;
  std::string name;
  DeviceTraits traits;
  VkPhysicalDeviceMemoryProperties memory{};

#define NEEDLEFISH_DECLARE(function) PFN_##function function = nullptr;
  NEEDLEFISH_VULKAN_DEVICE_FUNCTIONS(NEEDLEFISH_DECLARE)
#undef NEEDLEFISH_DECLARE
};

}  // namespace needlefish::vulkan
