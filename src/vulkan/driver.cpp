#include "vulkan/driver.h"

#include <algorithm>
#include <stdexcept>

#include "core/errors.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {
namespace {

std::string describe(VkResult result) {
  if (result == VK_ERROR_DEVICE_LOST) return "the device was lost";
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return "the device is out of memory";
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) return "the host is out of memory";
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) return "no driver is installed";
  return concatenate("the driver returned VkResult ", static_cast<int>(result));
}

PFN_vkVoidFunction found(PFN_vkVoidFunction function, const char* name) {
  if (function == nullptr) throw std::runtime_error(concatenate("vulkan: the driver lacks ", name));
  return function;
}

#ifdef NEEDLEFISH_VULKAN_MATRICES
// The largest that the shader can use.
std::optional<Fragment> find_fragment(const Device& lent) {
  const auto list =
      NEEDLEFISH_VULKAN_FUNCTION(lent, vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR);
  const auto volume = [](Fragment size) { return size.rows * size.channels * size.inputs; };
  const auto is_usable = [](std::uint32_t size) { return size == 8 || size == 16; };
  std::optional<Fragment> best;
  for (const auto& offer : enumerate<VkCooperativeMatrixPropertiesKHR>(
           [&](auto count, auto items) {
             check(list(lent.physical_device, count, items), "list its cooperative matrices");
           },
           {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
            .scope = VK_SCOPE_SUBGROUP_KHR})) {
    const Fragment size{offer.MSize, offer.NSize, offer.KSize};
    if (offer.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && offer.BType == offer.AType &&
        offer.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && offer.ResultType == offer.CType &&
        offer.scope == VK_SCOPE_SUBGROUP_KHR && is_usable(size.rows) && is_usable(size.channels) &&
        is_usable(size.inputs) && (!best || volume(size) > volume(*best))) {
      best = size;
    }
  }
  return best;
}
#else
std::optional<Fragment> find_fragment(const Device& /*lent*/) {
  refuse("vulkan: cooperative matrices need a build with NEEDLEFISH_VULKAN_MATRICES");
}
#endif

// Vulkan itself does not say, so without NVIDIA's extension this goes by the device's kind.
std::uint32_t count_cores(const Device& lent, DeviceKind kind) {
  const auto list = NEEDLEFISH_VULKAN_FUNCTION(lent, vkEnumerateDeviceExtensionProperties);
  const auto extensions = enumerate<VkExtensionProperties>([&](auto count, auto items) {
    check(list(lent.physical_device, nullptr, count, items), "list the device's extensions");
  });
  if (!has_extension(extensions, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return kind == DeviceKind::kDiscrete ? 64 : DeviceTraits{}.cores;
  }
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV cores{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &cores};
  NEEDLEFISH_VULKAN_FUNCTION(lent, vkGetPhysicalDeviceProperties2)(lent.physical_device, &all);
  return std::max(cores.shaderSMCount, 1U);
}

}  // namespace

void check(VkResult result, std::string_view action) {
  if (result == VK_SUCCESS) return;
  throw std::runtime_error(concatenate("vulkan: could not ", action, ": ", describe(result)));
}

bool has_extension(std::span<const VkExtensionProperties> offered, std::string_view name) {
  return std::ranges::any_of(
      offered, [&](const VkExtensionProperties& offer) { return offer.extensionName == name; });
}

DeviceKind kind_of(const VkPhysicalDeviceProperties& device) {
  if (device.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return DeviceKind::kDiscrete;
  if (device.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU) return DeviceKind::kIntegrated;
  return device.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? DeviceKind::kEmulator
                                                          : DeviceKind::kOther;
}

PFN_vkVoidFunction find_function(const Device& device, const char* name) {
  return found(device.get_instance_proc_addr(device.instance, name), name);
}

Driver::Driver(const Device& lent) : device(lent.device) {
  require(lent.get_instance_proc_addr != nullptr && lent.instance != VK_NULL_HANDLE &&
              lent.physical_device != VK_NULL_HANDLE && lent.device != VK_NULL_HANDLE,
          "vulkan: a Device must have its function and its three handles, got a null one");
  VkPhysicalDeviceSubgroupProperties subgroups{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &subgroups};
  NEEDLEFISH_VULKAN_FUNCTION(lent, vkGetPhysicalDeviceProperties2)(lent.physical_device, &all);
  NEEDLEFISH_VULKAN_FUNCTION(lent, vkGetPhysicalDeviceMemoryProperties)(lent.physical_device,
                                                                        &memory);
  const VkPhysicalDeviceLimits& limits = all.properties.limits;
  name = all.properties.deviceName;
  if (all.properties.apiVersion < VK_API_VERSION_1_1 ||
      limits.maxPerStageDescriptorStorageBuffers < shader::kBindings) {
    throw std::runtime_error(concatenate("vulkan: a device needs Vulkan 1.1 and ",
                                         shader::kBindings, " storage buffers in a shader, and ",
                                         name, " lacks one"));
  }

  traits = {.kind = kind_of(all.properties),
            .has_dot_product = lent.integer_dot_product,
            .fragment = lent.cooperative_matrices ? find_fragment(lent) : std::nullopt,
            .subgroup_size = subgroups.subgroupSize,
            .most_threads =
                std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            .most_shared_bytes = limits.maxComputeSharedMemorySize,
            .cores = count_cores(lent, kind_of(all.properties)),
            // The bound on bytes keeps the shaders' indices within 31 bits.
            .most_bound_bytes = std::min(limits.maxStorageBufferRange, std::uint32_t{1} << 31),
            .offset_alignment = static_cast<std::int64_t>(limits.minStorageBufferOffsetAlignment)};

  const auto get_function = NEEDLEFISH_VULKAN_FUNCTION(lent, vkGetDeviceProcAddr);
#define NEEDLEFISH_LOAD(function) \
  function = reinterpret_cast<PFN_##function>(found(get_function(device, #function), #function));
  NEEDLEFISH_VULKAN_DEVICE_FUNCTIONS(NEEDLEFISH_LOAD)
#undef NEEDLEFISH_LOAD
}

}  // namespace needlefish::vulkan
