#include "vulkan/queue.h"

#include <algorithm>
#include <array>
#include <limits>
#include <stdexcept>

#include "core/errors.h"

namespace needlefish::vulkan {
namespace {

constexpr std::size_t kStagingBytes = std::size_t{16} << 20;

// Vulkan lists faster types first, and promises one of the last kind in each list.
std::uint32_t choose_memory_type(const Driver& driver, std::uint32_t allowed, Memory memory) {
  constexpr VkMemoryPropertyFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  constexpr std::array<VkMemoryPropertyFlags, 2> kHost{kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
                                                       kMapped};
  constexpr std::array<VkMemoryPropertyFlags, 1> kDevice{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  using Kinds = std::span<const VkMemoryPropertyFlags>;
  for (const VkMemoryPropertyFlags wanted :
       memory == Memory::kHost ? Kinds(kHost) : Kinds(kDevice)) {
    for (std::uint32_t type = 0; type < driver.memory.memoryTypeCount; ++type) {
      const VkMemoryPropertyFlags flags = driver.memory.memoryTypes[type].propertyFlags;
      if ((allowed >> type) % 2 == 1 && (flags & wanted) == wanted) return type;
    }
  }
  throw std::runtime_error("vulkan: the device has no type of memory that suits a buffer");
}

VkCommandBuffer allocate_command_buffer(const Driver& driver, VkCommandPool pool) {
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool,
                                         .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                         .commandBufferCount = 1};
  VkCommandBuffer buffer = VK_NULL_HANDLE;
  check(driver.vkAllocateCommandBuffers(driver.device, &info, &buffer),
        "allocate a command buffer");
  return buffer;
}

}  // namespace

DeviceBuffer::DeviceBuffer(const Driver& driver, std::size_t bytes, Memory memory)
    : size_(std::max<std::size_t>((bytes + 3) / 4 * 4, 4)) {
  const std::string action = concatenate("allocate ", size_, " bytes");
  buffer_ =
      driver.create(driver.vkCreateBuffer, driver.vkDestroyBuffer,
                    {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                     .size = size_,
                     .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                              VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT},
                    action);
  VkMemoryRequirements needs{};
  driver.vkGetBufferMemoryRequirements(driver.device, buffer_.get(), &needs);
  memory_ =
      driver.create(driver.vkAllocateMemory, driver.vkFreeMemory,
                    {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                     .allocationSize = needs.size,
                     .memoryTypeIndex = choose_memory_type(driver, needs.memoryTypeBits, memory)},
                    action);
  check(driver.vkBindBufferMemory(driver.device, buffer_.get(), memory_.get(), 0), action);
  if (memory == Memory::kDevice) return;
  void* mapped = nullptr;
  check(driver.vkMapMemory(driver.device, memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped), action);
  data_ = static_cast<std::byte*>(mapped);
}

Queue::Queue(Pipelines& pipelines, VkQueue queue, std::uint32_t family)
    : driver_(pipelines.driver),
      queue_(queue),
      pool_(driver_.create(
          driver_.vkCreateCommandPool, driver_.vkDestroyCommandPool,
          {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family},
          "make a command pool")),
      fence_(driver_.create(driver_.vkCreateFence, driver_.vkDestroyFence,
                            {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "make a fence")),
      commands_(pipelines, allocate_command_buffer(driver_, pool_.get())) {}

void Queue::run(const std::function<void(Commands&)>& record) {
  if (failure_) throw std::runtime_error(*failure_);
  VkCommandBuffer buffer = commands_.buffer();
  check(driver_.vkResetCommandPool(driver_.device, pool_.get(), 0), "reset a command pool");
  commands_.restart();
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                       .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(driver_.vkBeginCommandBuffer(buffer, &begin), "begin a command buffer");
  record(commands_);
  commands_.show_writes_to_host();
  check(driver_.vkEndCommandBuffer(buffer), "end a command buffer");

  const VkSubmitInfo submission{
      .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &buffer};
  try {
    check(driver_.vkQueueSubmit(queue_, 1, &submission, fence_.get()), "submit work");
    check(driver_.vkWaitForFences(driver_.device, 1, &fence_.get(), VK_TRUE,
                                  std::numeric_limits<std::uint64_t>::max()),
          "finish its work");
    check(driver_.vkResetFences(driver_.device, 1, &fence_.get()), "reset a fence");
  } catch (const std::runtime_error& error) {
    // A lost device may report success later, but its memory can no longer be trusted.
    failure_ = error.what();
    throw;
  }
}

DeviceBuffer Queue::upload(std::span<const std::byte> bytes) {
  DeviceBuffer target(driver_, bytes.size(), Memory::kDevice);
  const DeviceBuffer staging(driver_, std::min(bytes.size(), kStagingBytes), Memory::kHost);
  for (std::size_t done = 0; done < bytes.size(); done += kStagingBytes) {
    const std::size_t count = std::min(bytes.size() - done, kStagingBytes);
    std::ranges::copy(bytes.subspan(done, count), staging.data());
    run([&](Commands& commands) {
      commands.copy(staging.range(0, count), target.range(done, count));
    });
  }
  return target;
}

void Queue::download(const BufferRange& source, std::span<std::byte> bytes) {
  const DeviceBuffer staging(driver_, bytes.size(), Memory::kHost);
  run([&](Commands& commands) {
    commands.copy({source.buffer, source.offset, bytes.size()}, staging.range());
  });
  std::copy_n(staging.data(), bytes.size(), bytes.begin());
}

}  // namespace needlefish::vulkan
