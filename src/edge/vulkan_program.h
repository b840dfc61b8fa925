// Runs a Program on a Vulkan device. All its layers go in one submission.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "edge/interpreter.h"
#include "vulkan/own_device.h"
#include "vulkan/queue.h"

namespace needlefish::edge {

// A device that has passed the self-check, with the memory that programs share. They take turns.
class VulkanRuntime {
 public:
  explicit VulkanRuntime(PFN_vkGetInstanceProcAddr loader = vulkan::system_loader());

  // The process's own, which is opened on first use.
  static VulkanRuntime& shared();

 private:
  friend class VulkanProgram;

  std::shared_ptr<const vulkan::DeviceBuffer> upload(const std::string& key,
                                                     std::span<const std::byte> bytes);

  vulkan::OwnDevice device_;
  vulkan::Pipelines pipelines_;
  vulkan::Queue queue_;
  std::mutex mutex_;
  // A key is a hash of the bytes, so programs with the same constant share its copy.
  std::map<std::string, std::weak_ptr<const vulkan::DeviceBuffer>> constants_;
  // These two hold the tensors of a call, and grow to suit the largest.
  vulkan::DeviceBuffer staging_;
  vulkan::DeviceBuffer workspace_;
};

class VulkanProgram {
 public:
  // Uploads the constants, which have been checked, and needs their bytes no more. The program and
  // the runtime must outlive this.
  VulkanProgram(const Program& program, ConstantBytes constants, VulkanRuntime& runtime);

  // Nothing is written to the outputs unless every layer has succeeded.
  void run(Arguments& arguments) const;

 private:
  const Program& program_;
  VulkanRuntime& runtime_;
  // A constant is on the device, unless it is the scales or zero points of an x.
  std::vector<std::shared_ptr<const vulkan::DeviceBuffer>> on_device_;
  std::vector<std::vector<std::byte>> on_host_;
};

}  // namespace needlefish::edge
