// What a call borrows from its caller: the library owns no threads, streams or device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory_resource>
#include <string_view>

namespace needlefish {

// Vulkan's memory has no pointers, so its calls take no Context. They are in needlefish/vulkan.h.
enum class DeviceFamily : std::uint8_t { kCpu, kCuda, kVulkan };

inline constexpr std::array kDeviceFamilies{DeviceFamily::kCpu, DeviceFamily::kCuda,
                                            DeviceFamily::kVulkan};

// "cpu", "cuda" or "vulkan".
std::string_view to_string(DeviceFamily family);

// Runs task(begin, end) over disjoint ranges that cover [0, count), and returns when all are done.
// Tasks do not throw. An empty function means the calling thread alone.
using RangeTask = std::function<void(std::int64_t begin, std::int64_t end)>;
using ParallelFor = std::function<void(std::int64_t count, const RangeTask& task)>;

// Returns device memory, aligned to 64 bytes, that the call's work on its stream may use.
// A call asks for it at most once.
using ScratchAllocator = std::function<void*(std::size_t bytes)>;

// A GPU call runs in the thread's current CUDA context if that is on `device`, and otherwise in the
// device's primary context. The driver and NVRTC are opened on the first such call.
struct Context {
  DeviceFamily family = DeviceFamily::kCpu;
  ParallelFor parallel_for;  // CPU only.
  int device = 0;            // CUDA only, as are the next two.
  void* stream = nullptr;    // A cudaStream_t.
  ScratchAllocator allocate_scratch;
  // Makes the bits of a row of y depend on no other row of x, nor on their number.
  bool batch_invariant = false;
  // CPU only: where `linear` gets all its working memory. Several threads may ask at once.
  std::pmr::memory_resource* memory = std::pmr::new_delete_resource();
};

}  // namespace needlefish
