#include "vulkan/commands.h"

namespace needlefish::vulkan {
namespace {

constexpr std::uint32_t kSetsInPool = 32;

}  // namespace

void Commands::dispatch(const Variant& variant, const Bindings& bindings,
                        const shader::Parameters& parameters, Workgroups workgroups) {
  const Driver& driver = pipelines_.driver;
  VkPipeline pipeline = pipelines_.get(variant);
  VkDescriptorSet set = take_set();
  std::array<VkDescriptorBufferInfo, shader::kBindings> buffers{};
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    // Vulkan wants a buffer even where the shader will not read one.
    const bool is_used = bindings[index].buffer != VK_NULL_HANDLE;
    const auto& [buffer, offset, size] = bindings[is_used ? index : shader::kOutputBinding];
    buffers[index] = {buffer, offset, size};
  }
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = set,
                                   .descriptorCount = buffers.size(),
                                   .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                   .pBufferInfo = buffers.data()};
  driver.vkUpdateDescriptorSets(driver.device, 1, &write, 0, nullptr);

  wait_before(VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
              VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
  VkPipelineLayout layout = pipelines_.layout.get();
  driver.vkCmdBindPipeline(buffer_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
  driver.vkCmdBindDescriptorSets(buffer_, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1, &set, 0,
                                 nullptr);
  driver.vkCmdPushConstants(buffer_, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof parameters,
                            &parameters);
  driver.vkCmdDispatch(buffer_, workgroups.x, workgroups.y, workgroups.z);
}

void Commands::copy(const BufferRange& source, const BufferRange& target) {
  if (source.size == 0) return;
  wait_before(VK_PIPELINE_STAGE_TRANSFER_BIT,
              VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
  const VkBufferCopy region{source.offset, target.offset, source.size};
  pipelines_.driver.vkCmdCopyBuffer(buffer_, source.buffer, target.buffer, 1, &region);
}

void Commands::show_writes_to_host() {
  wait_before(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
}

void Commands::wait_before(VkPipelineStageFlags stages, VkAccessFlags accesses) {
  const VkMemoryBarrier barrier{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
      .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
      .dstAccessMask = accesses};
  pipelines_.driver.vkCmdPipelineBarrier(
      buffer_, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT, stages, 0, 1,
      &barrier, 0, nullptr, 0, nullptr);
}

VkDescriptorSet Commands::take_set() {
  if (sets_in_use_ == sets_.size()) {
    const Driver& driver = pipelines_.driver;
    const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                    kSetsInPool * shader::kBindings};
    pools_.push_back(driver.create(driver.vkCreateDescriptorPool, driver.vkDestroyDescriptorPool,
                                   {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                    .maxSets = kSetsInPool,
                                    .poolSizeCount = 1,
                                    .pPoolSizes = &size},
                                   "make a pool of descriptors"));
    std::array<VkDescriptorSetLayout, kSetsInPool> layouts{};
    layouts.fill(pipelines_.set_layout.get());
    const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                           .descriptorPool = pools_.back().get(),
                                           .descriptorSetCount = kSetsInPool,
                                           .pSetLayouts = layouts.data()};
    std::array<VkDescriptorSet, kSetsInPool> more{};
    check(driver.vkAllocateDescriptorSets(driver.device, &info, more.data()),
          "allocate descriptors");
    sets_.insert(sets_.end(), more.begin(), more.end());
  }
  return sets_[sets_in_use_++];
}

}  // namespace needlefish::vulkan
