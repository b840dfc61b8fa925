// Writes into a command buffer, and keeps the descriptor sets that its dispatches use.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "vulkan/pipelines.h"

namespace needlefish::vulkan {

// A binding that the dispatch does not use is left null.
using Bindings = std::array<BufferRange, shader::kBindings>;

struct Workgroups {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

// Each command waits for all the dispatches and copies before it.
class Commands {
 public:
  Commands(Pipelines& pipelines, VkCommandBuffer buffer) : pipelines_(pipelines), buffer_(buffer) {}

  void dispatch(const Variant& variant, const Bindings& bindings,
                const shader::Parameters& parameters, Workgroups workgroups);
  // It copies all of `source`.
  void copy(const BufferRange& source, const BufferRange& target);
  void show_writes_to_host();

  // Uses the descriptor sets again. The commands that were recorded so far must have finished.
  void restart() { sets_in_use_ = 0; }

  [[nodiscard]] const DeviceTraits& traits() const { return pipelines_.driver.traits; }
  [[nodiscard]] VkCommandBuffer buffer() const { return buffer_; }

 private:
  void wait_before(VkPipelineStageFlags stages, VkAccessFlags accesses);
  VkDescriptorSet take_set();

  Pipelines& pipelines_;
  VkCommandBuffer buffer_;
  std::vector<Owned<VkDescriptorPool>> pools_;
  std::vector<VkDescriptorSet> sets_;
  std::size_t sets_in_use_ = 0;
};

}  // namespace needlefish::vulkan
