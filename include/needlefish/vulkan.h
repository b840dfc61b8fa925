// Linear layers on a Vulkan device that the caller owns. It needs NEEDLEFISH_BUILD_VULKAN.
//
// A bad argument throws std::invalid_argument, and a failure of the driver std::runtime_error.
#pragma once

#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "needlefish/linear.h"

namespace needlefish::vulkan {

class Commands;
class Pipelines;

// The instance and the device must both be of Vulkan 1.1 or later.
struct Device {
  PFN_vkGetInstanceProcAddr get_instance_proc_addr = nullptr;  // The library links no loader.
  VkInstance instance = VK_NULL_HANDLE;
  VkPhysicalDevice physical_device = VK_NULL_HANDLE;
  VkDevice device = VK_NULL_HANDLE;
  // Whether the device was created with shaderIntegerDotProduct. Int8 activations use it.
  bool integer_dot_product = false;
  // Whether it was created, under Vulkan 1.3, with cooperativeMatrix, shaderFloat16,
  // computeFullSubgroups, vulkanMemoryModel and vulkanMemoryModelDeviceScope. A GPU then uses them
  // for a float16 x of more than four rows, and rounds each weight to float16.
  bool cooperative_matrices = false;
};

// Part of a buffer that has VK_BUFFER_USAGE_STORAGE_BUFFER_BIT. The offset is a multiple of the
// device's minStorageBufferOffsetAlignment. The size covers the contents, rounded up to 4 bytes.
struct BufferRange {
  VkBuffer buffer = VK_NULL_HANDLE;  // An optional operand is left out if this is null.
  VkDeviceSize offset = 0;
  VkDeviceSize size = 0;
};

struct RmsNorm {
  BufferRange weight;  // [K]
  float epsilon = 0;
};

// y = activation(norm(x) Wᵀ + bias) + residual, as in needlefish/linear.h. Arrays are contiguous,
// and neither y nor the scratch memory overlaps any other.
struct LinearCall {
  BufferRange x;                         // [rows, K]
  FloatType type = FloatType::kFloat32;  // Of every array but the weight.
  std::int64_t rows = 0;
  PackedLayout layout;  // Planned for DeviceFamily::kVulkan.
  BufferRange weight;   // The bytes that `pack` wrote.
  BufferRange y;        // [rows, output_columns]
  BufferRange scratch;  // Of Kernels::scratch_bytes. Layers in a chain may share it.
  BufferRange bias;     // [N]; optional.
  Activation activation = Activation::kNone;
  std::optional<RmsNorm> norm;
  BufferRange residual;  // Like y; optional.
};

// A device's pipelines, each of which is compiled on first use. Threads may share it. Destroy it
// after its recorders, and before the device.
class Kernels {
 public:
  explicit Kernels(const Device& device);
  ~Kernels();

  // It may be zero. The call's buffers need not be set yet.
  [[nodiscard]] VkDeviceSize scratch_bytes(const LinearCall& call) const;

  // Runs a few small layers on the queue, and throws unless the results match the CPU's. Call it
  // once for a driver that you have not met.
  void self_check(VkQueue queue, std::uint32_t queue_family);

 private:
  friend class Recorder;

  std::unique_ptr<Pipelines> pipelines_;
};

// Adds layers to a command buffer that the caller begins, ends and submits. It owns their
// descriptor sets, so it must live until that work has finished.
class Recorder {
 public:
  Recorder(Kernels& kernels, VkCommandBuffer command_buffer);
  ~Recorder();

  // The layer starts with a barrier, which waits for all earlier compute shaders and transfers.
  // Whatever else reads y needs a barrier of its own. This replaces the command buffer's compute
  // pipeline, descriptor set 0 and push constants.
  void linear(const LinearCall& call);

 private:
  std::unique_ptr<Commands> commands_;
};

}  // namespace needlefish::vulkan
