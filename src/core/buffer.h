// Working memory for a call on the CPU, which comes from its Context.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <type_traits>
#include <utility>

namespace needlefish {

// An array that starts on a cache line. Unless a value is given, its elements start undefined.
template <typename Element>
class Buffer {
  static_assert(std::is_trivially_copyable_v<Element>);

 public:
  Buffer() = default;
  Buffer(std::int64_t count, std::pmr::memory_resource* memory) : count_(count), memory_(memory) {
    if (count > 0) data_ = static_cast<Element*>(memory->allocate(bytes(), kAlignment));
  }
  Buffer(std::int64_t count, const Element& value, std::pmr::memory_resource* memory)
      : Buffer(count, memory) {
    std::fill_n(data_, count, value);
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(count_, other.count_);
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~Buffer() {
    if (data_ != nullptr) memory_->deallocate(data_, bytes(), kAlignment);
  }

  // It is null if there are no elements.
  [[nodiscard]] Element* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return count_; }
  [[nodiscard]] Element* begin() const { return data_; }
  [[nodiscard]] Element* end() const { return data_ + count_; }
  Element& operator[](std::int64_t index) const { return data_[index]; }

 private:
  static constexpr std::size_t kAlignment = 64;

  [[nodiscard]] std::size_t bytes() const { return count_ * sizeof(Element); }

  Element* data_ = nullptr;
  std::int64_t count_ = 0;
  std::pmr::memory_resource* memory_ = nullptr;
};

// Destroys an object that `make_owned` made.
struct ReturnToMemory {
  std::pmr::memory_resource* memory;
  std::size_t bytes;

  template <typename Object>
  void operator()(Object* object) const {
    std::destroy_at(object);
    memory->deallocate(object, bytes);
  }
};

template <typename Object>
using Owned = std::unique_ptr<Object, ReturnToMemory>;

// The result may be held as its first base class, if that has a virtual destructor.
template <typename Object, typename... Arguments>
Owned<Object> make_owned(std::pmr::memory_resource* memory, Arguments&&... arguments) {
  static_assert(alignof(Object) <= alignof(std::max_align_t));
  void* const place = memory->allocate(sizeof(Object));
  try {
    return {new (place) Object(std::forward<Arguments>(arguments)...), {memory, sizeof(Object)}};
  } catch (...) {
    memory->deallocate(place, sizeof(Object));
    throw;
  }
}

}  // namespace needlefish
