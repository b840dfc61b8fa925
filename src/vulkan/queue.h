// Memory and submissions, for the callers that have none of their own: the delegate, the self-check
// and the benchmark.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "vulkan/commands.h"

namespace needlefish::vulkan {

enum class Memory : std::uint8_t { kDevice, kHost };

class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  // The size is rounded up to whole words.
  DeviceBuffer(const Driver& driver, std::size_t bytes, Memory memory);

  [[nodiscard]] BufferRange range() const { return {buffer_.get(), 0, size_}; }
  [[nodiscard]] BufferRange range(std::size_t offset, std::size_t bytes) const {
    return {buffer_.get(), offset, bytes};
  }
  [[nodiscard]] std::size_t size() const { return size_; }
  // It is null unless the memory is the host's.
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  std::size_t size_ = 0;
  std::byte* data_ = nullptr;
};

// One thread at a time may use it.
class Queue {
 public:
  Queue(Pipelines& pipelines, VkQueue queue, std::uint32_t family);

  // Records, submits once and waits. After a submission has failed, so does every later call.
  void run(const std::function<void(Commands&)>& record);

  // The buffer is in the device's memory.
  DeviceBuffer upload(std::span<const std::byte> bytes);
  void download(const BufferRange& source, std::span<std::byte> bytes);

  [[nodiscard]] const Driver& driver() const { return driver_; }

 private:
  const Driver& driver_;
  VkQueue queue_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  Commands commands_;
  std::optional<std::string> failure_;
};

}  // namespace needlefish::vulkan
