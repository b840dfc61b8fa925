// Opens a device, for the callers that have none to lend.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "needlefish/vulkan.h"

namespace needlefish::vulkan {

// Opens the system's loader on first use, and throws std::runtime_error if there is none.
PFN_vkGetInstanceProcAddr system_loader();

// The device is the one that NEEDLEFISH_VULKAN_DEVICE numbers, from 0. Without that, it is the
// first discrete GPU, or else the first integrated one, or else any. It has every feature that
// helps.
class OwnDevice {
 public:
  explicit OwnDevice(PFN_vkGetInstanceProcAddr loader = system_loader());

  Device handles;
  VkQueue queue = VK_NULL_HANDLE;
  std::uint32_t queue_family = 0;
  VkPhysicalDeviceProperties properties{};
  std::string description;  // Its number among the devices, its name and its kind.

 private:
  void create_instance();
  void choose_physical_device();
  void create_device();

  std::unique_ptr<VkInstance_T, std::function<void(VkInstance)>> instance_;
  std::unique_ptr<VkDevice_T, std::function<void(VkDevice)>> device_;
};

}  // namespace needlefish::vulkan
