// Keeps loaded kernels, and queues them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "cuda/runtime/architecture.h"
#include "cuda/runtime/driver.h"
#include "needlefish/context.h"

namespace needlefish::cuda {

// Loaded kernels, by device and whatever else tells them apart.
template <class Key>
class KernelTable {
 public:
  template <class Load>
  CUkernel find_or_load(const Key& key, Load load) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    }
    CUkernel kernel = load();  // No lock is held, so compiling holds up no other thread.
    const std::unique_lock lock(mutex_);
    return kernels_.try_emplace(key, kernel).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, CUkernel> kernels_;
};

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  int cluster = 1;
  int shared_bytes = 0;
  int parts = 1;
};

void launch(CUkernel kernel, const LaunchShape& shape, void** parameters,
            const Architecture& architecture, const Context& context);

// The context's scratch memory, which it gives once in a call.
std::byte* allocate_scratch(std::int64_t bytes, const Context& context);

// Whether every row of a matrix starts at a multiple of `bytes`.
inline bool rows_are_aligned(const void* data, std::int64_t pitch_bytes, int bytes) {
  return (reinterpret_cast<std::uintptr_t>(data) | pitch_bytes) % bytes == 0;
}

}  // namespace needlefish::cuda
