#include "edge/block_pool.h"

#include <algorithm>
#include <new>
#include <utility>

namespace needlefish::edge {

void* BlockPool::do_allocate(std::size_t bytes, std::size_t alignment) {
  const std::size_t size = std::max(bytes, kAlignment);
  if (alignment > kAlignment) throw std::bad_alloc();
  const std::scoped_lock lock(mutex_);
  for (FreeBlock** link = &free_; *link != nullptr; link = &(*link)->next) {
    if ((*link)->size == size) return std::exchange(*link, (*link)->next);
  }
  void* const block = arena_(size);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void BlockPool::do_deallocate(void* block, std::size_t bytes, std::size_t /*alignment*/) {
  const std::scoped_lock lock(mutex_);
  free_ = new (block) FreeBlock{free_, std::max(bytes, kAlignment)};
}

}  // namespace needlefish::edge
