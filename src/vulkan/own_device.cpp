#include "vulkan/own_device.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "vulkan/driver.h"

namespace needlefish::vulkan {
namespace {

#if defined(__APPLE__)
constexpr const char* kLoader = "libvulkan.1.dylib";
#elif defined(__ANDROID__)
constexpr const char* kLoader = "libvulkan.so";
#else
constexpr const char* kLoader = "libvulkan.so.1";
#endif

// Of the extensions that are offered, it collects those to enable.
class Extensions {
 public:
  explicit Extensions(const auto& list) : offered_(enumerate<VkExtensionProperties>(list)) {}

  bool enable(const char* name) {
    const bool is_offered = has_extension(offered_, name);
    if (is_offered) enabled.push_back(name);
    return is_offered;
  }

  std::vector<const char*> enabled;

 private:
  std::vector<VkExtensionProperties> offered_;
};

// In the order of DeviceKind, which is also that of preference.
constexpr std::array kKindNames{"a discrete GPU", "an integrated GPU", "a virtual device",
                                "a slow emulator on the CPU"};

// The optional features that the shaders use, as a chain of Vulkan's structures.
class Features {
 public:
  Features(Extensions& extensions, [[maybe_unused]] std::uint32_t version) {
    if (extensions.enable(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) link(dot_product_);
#ifdef NEEDLEFISH_VULKAN_MATRICES
    if (version >= VK_API_VERSION_1_3 &&
        extensions.enable(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) {
      link(matrices_);
      link(float16_);
      link(memory_model_);
      link(subgroups_);
    }
#endif
  }

  // Keeps those that the device has.
  void query(const Device& device) {
    NEEDLEFISH_VULKAN_FUNCTION(device, vkGetPhysicalDeviceFeatures2)(device.physical_device, &all_);
#ifdef NEEDLEFISH_VULKAN_MATRICES
    matrices_.cooperativeMatrixRobustBufferAccess = VK_FALSE;
#endif
  }

  [[nodiscard]] const void* chain() const { return all_.pNext; }
  [[nodiscard]] bool has_dot_product() const { return dot_product_.shaderIntegerDotProduct; }

  [[nodiscard]] bool has_matrices() const {
#ifdef NEEDLEFISH_VULKAN_MATRICES
    return matrices_.cooperativeMatrix && float16_.shaderFloat16 &&
           memory_model_.vulkanMemoryModel && memory_model_.vulkanMemoryModelDeviceScope &&
           subgroups_.computeFullSubgroups;
#else
    return false;
#endif
  }

 private:
  void link(auto& features) { features.pNext = std::exchange(all_.pNext, &features); }

  VkPhysicalDeviceFeatures2 all_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot_product_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
#ifdef NEEDLEFISH_VULKAN_MATRICES
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderFloat16Int8Features float16_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES};
  VkPhysicalDeviceVulkanMemoryModelFeatures memory_model_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroups_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
#endif
};

}  // namespace

PFN_vkGetInstanceProcAddr system_loader() {
  static const auto loader = [] {
    void* const library = dlopen(kLoader, RTLD_NOW | RTLD_LOCAL);
    void* const function = library == nullptr ? nullptr : dlsym(library, "vkGetInstanceProcAddr");
    if (function == nullptr) {
      throw std::runtime_error(concatenate("vulkan: could not open the loader: ", dlerror()));
    }
    return reinterpret_cast<PFN_vkGetInstanceProcAddr>(function);
  }();
  return loader;
}

OwnDevice::OwnDevice(PFN_vkGetInstanceProcAddr loader) : handles{loader} {
  create_instance();
  choose_physical_device();
  create_device();
}

void OwnDevice::create_instance() {
  const auto list = NEEDLEFISH_VULKAN_FUNCTION(handles, vkEnumerateInstanceExtensionProperties);
  Extensions extensions(
      [&](auto count, auto items) { check(list(nullptr, count, items), "list its extensions"); });
  // Without this, the loader hides MoltenVK.
  const bool is_portable = extensions.enable(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
      .pEngineName = "needlefish",
      .apiVersion = VK_API_VERSION_1_3};  // The newest that it uses.
  const VkInstanceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
      .flags =
          is_portable ? VkInstanceCreateFlags{VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR} : 0,
      .pApplicationInfo = &application,
      .enabledExtensionCount = static_cast<std::uint32_t>(extensions.enabled.size()),
      .ppEnabledExtensionNames = extensions.enabled.data()};
  check(NEEDLEFISH_VULKAN_FUNCTION(handles, vkCreateInstance)(&info, nullptr, &handles.instance),
        "start");
  const auto destroy = NEEDLEFISH_VULKAN_FUNCTION(handles, vkDestroyInstance);
  instance_ = {handles.instance, [destroy](VkInstance instance) { destroy(instance, nullptr); }};
}

void OwnDevice::choose_physical_device() {
  const auto list = NEEDLEFISH_VULKAN_FUNCTION(handles, vkEnumeratePhysicalDevices);
  const auto devices = enumerate<VkPhysicalDevice>([&](auto count, auto items) {
    check(list(handles.instance, count, items), "list its devices");
  });
  if (devices.empty()) throw std::runtime_error("vulkan: the drivers found no device");
  const auto properties_of = [&](VkPhysicalDevice device) {
    VkPhysicalDeviceProperties found{};
    NEEDLEFISH_VULKAN_FUNCTION(handles, vkGetPhysicalDeviceProperties)(device, &found);
    return found;
  };
  auto chosen = std::ranges::min_element(
      devices, {}, [&](VkPhysicalDevice device) { return kind_of(properties_of(device)); });
  if (const char* const number = std::getenv("NEEDLEFISH_VULKAN_DEVICE"); number && *number != 0) {
    chosen = devices.begin();
    while (chosen != devices.end() && std::to_string(chosen - devices.begin()) != number) ++chosen;
    if (chosen == devices.end()) {
      throw std::runtime_error(concatenate("vulkan: NEEDLEFISH_VULKAN_DEVICE must be from 0 to ",
                                           devices.size() - 1, ", got ", Quoted{number}));
    }
  }
  handles.physical_device = *chosen;
  properties = properties_of(*chosen);
  description = concatenate("device ", chosen - devices.begin(), " of ", devices.size(), ": ",
                            std::string_view(properties.deviceName), ", ",
                            kKindNames.at(static_cast<std::size_t>(kind_of(properties))));
}

void OwnDevice::create_device() {
  VkPhysicalDevice physical = handles.physical_device;
  const auto list_families =
      NEEDLEFISH_VULKAN_FUNCTION(handles, vkGetPhysicalDeviceQueueFamilyProperties);
  const auto families = enumerate<VkQueueFamilyProperties>(
      [&](auto count, auto items) { list_families(physical, count, items); });
  const auto family = std::ranges::find_if(families, [](const VkQueueFamilyProperties& offer) {
    return (offer.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0;
  });
  if (family == families.end()) {
    throw std::runtime_error(
        concatenate("vulkan: there is no queue for computing on ", description));
  }
  queue_family = family - families.begin();

  const auto list = NEEDLEFISH_VULKAN_FUNCTION(handles, vkEnumerateDeviceExtensionProperties);
  Extensions extensions([&](auto count, auto items) {
    check(list(physical, nullptr, count, items), "list the device's extensions");
  });
  extensions.enable("VK_KHR_portability_subset");  // A device that offers it demands it.
  Features features(extensions, properties.apiVersion);
  features.query(handles);
  handles.integer_dot_product = features.has_dot_product();
  handles.cooperative_matrices = features.has_matrices();

  const float priority = 1;
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = queue_family,
                                       .queueCount = 1,
                                       .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = features.chain(),
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queues,
      .enabledExtensionCount = static_cast<std::uint32_t>(extensions.enabled.size()),
      .ppEnabledExtensionNames = extensions.enabled.data()};
  check(NEEDLEFISH_VULKAN_FUNCTION(handles, vkCreateDevice)(physical, &info, nullptr,
                                                            &handles.device),
        concatenate("open ", description));
  const auto destroy = NEEDLEFISH_VULKAN_FUNCTION(handles, vkDestroyDevice);
  device_ = {handles.device, [destroy](VkDevice device) { destroy(device, nullptr); }};
  NEEDLEFISH_VULKAN_FUNCTION(handles, vkGetDeviceQueue)(handles.device, queue_family, 0, &queue);
}

}  // namespace needlefish::vulkan
