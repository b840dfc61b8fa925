// A value for each GPU, made on first use and from then on read without a lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

#include "cuda/runtime/driver.h"

namespace needlefish::cuda {

template <typename Value, Value (*make)(CUdevice)>
const Value& per_device(int device) {
  struct Slot {
    std::atomic<bool> ready = false;
    std::mutex making;  // Not std::call_once, which on some systems hangs after an exception.
    Value value{};
  };
  check_device(device);
  static std::vector<Slot> slots(static_cast<std::size_t>(driver().device_count));
  Slot& slot = slots[static_cast<std::size_t>(device)];
  if (!slot.ready.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(slot.making);
    if (!slot.ready.load(std::memory_order_relaxed)) {
      slot.value = make(device_handle(device));
      slot.ready.store(true, std::memory_order_release);
    }
  }
  return slot.value;
}

}  // namespace needlefish::cuda
