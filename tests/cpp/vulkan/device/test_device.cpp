#include "tests/cpp/vulkan/device/test_device.h"

#include <array>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/errors.h"

namespace needlefish::testing_support {
namespace {

std::vector<std::string> complaints;

VkBool32 VKAPI_CALL note_complaint(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                   VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                                   const VkDebugUtilsMessengerCallbackDataEXT* data,
                                   void* /*user*/) {
  complaints.emplace_back(data->pMessage);
  return VK_FALSE;
}

VkResult VKAPI_CALL create_validated_instance(const VkInstanceCreateInfo* given,
                                              const VkAllocationCallbacks* allocator,
                                              VkInstance* instance) {
  constexpr std::array kLayers{"VK_LAYER_KHRONOS_validation"};
  constexpr std::array kExtensions{VK_EXT_DEBUG_UTILS_EXTENSION_NAME};
  constexpr std::array kChecks{VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT,
                               VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT};
  const VkValidationFeaturesEXT checks{VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr,
                                       kChecks.size(), kChecks.data()};
  const VkInstanceCreateInfo info{given->sType,
                                  &checks,
                                  0,
                                  given->pApplicationInfo,
                                  kLayers.size(),
                                  kLayers.data(),
                                  kExtensions.size(),
                                  kExtensions.data()};
  vulkan::Device lent{vulkan::system_loader()};
  const VkResult result =
      NEEDLEFISH_VULKAN_FUNCTION(lent, vkCreateInstance)(&info, allocator, instance);
  if (result != VK_SUCCESS) return result;

  lent.instance = *instance;
  const VkDebugUtilsMessengerCreateInfoEXT listener{
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                         VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = note_complaint};
  VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
  return NEEDLEFISH_VULKAN_FUNCTION(lent, vkCreateDebugUtilsMessengerEXT)(*instance, &listener,
                                                                          nullptr, &messenger);
}

PFN_vkVoidFunction VKAPI_CALL validating_loader(VkInstance instance, const char* name) {
  if (std::string_view(name) != "vkCreateInstance") return vulkan::system_loader()(instance, name);
  return reinterpret_cast<PFN_vkVoidFunction>(create_validated_instance);
}

}  // namespace

bool validates() { return std::getenv("NEEDLEFISH_VULKAN_VALIDATE") != nullptr; }

std::vector<std::string> take_complaints() { return std::exchange(complaints, {}); }

// None of these is destroyed, because at exit the driver may already have been unloaded.

vulkan::OwnDevice& VulkanTest::device() {
  static auto* const own =
      new vulkan::OwnDevice(validates() ? validating_loader : vulkan::system_loader());
  return *own;
}

vulkan::Pipelines& VulkanTest::pipelines() {
  static auto* const own = new vulkan::Pipelines(device().handles);
  return *own;
}

vulkan::Queue& VulkanTest::queue() {
  static auto* const own = new vulkan::Queue(pipelines(), device().queue, device().queue_family);
  return *own;
}

void VulkanTest::TearDown() {
  traits() = own_traits_;
  for (const std::string& complaint : take_complaints()) ADD_FAILURE() << complaint;
  if (const char* const expected = std::getenv("NEEDLEFISH_EXPECTED_VULKAN")) {
    EXPECT_EQ(concatenate(traits().subgroup_size, traits().fragment ? "+matrices" : ""), expected);
  }
}

}  // namespace needlefish::testing_support
