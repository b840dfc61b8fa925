// Working memory for one call, from an arena that frees only when the call has ended.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <mutex>

#include "needlefish/context.h"

namespace needlefish::edge {

// Threads may share it. They ask for the same few sizes again and again, so it keeps the blocks
// that they return, and the arena need hold little more than what is in use at once.
class BlockPool final : public std::pmr::memory_resource {
 public:
  // Blocks are aligned to this, and the arena must align its own likewise.
  static constexpr std::size_t kAlignment = 64;

  // The arena returns null when it is full, and the pool then throws std::bad_alloc.
  explicit BlockPool(ScratchAllocator arena) : arena_(std::move(arena)) {}

 private:
  // The start of a block that has been returned.
  struct FreeBlock {
    FreeBlock* next;
    std::size_t size;
  };

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  ScratchAllocator arena_;
  std::mutex mutex_;
  FreeBlock* free_ = nullptr;
};

}  // namespace needlefish::edge
