// Runs a file's "forward" on ones, as an application with no heap to spare would:
//
//   run_file FILE.pte mapped|copied ROWS SCRATCH_BYTES [WEIGHTS.ptd]
//
// It prints the sum of y, and the bytes taken from the heap while loading, apart from the
// planned tensors, and while executing.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

namespace {

namespace extension = executorch::extension;
namespace runtime = executorch::runtime;

using runtime::Error;

std::atomic<std::size_t> heap_bytes = 0;

// Module::execute would use the heap for its own lists.
struct OpenModule : extension::Module {
  using Module::Module;

  runtime::Method& forward_method() { return *methods_.at("forward").method; }
};

}  // namespace

void* operator new(std::size_t size) {
  heap_bytes += size;
  return std::malloc(size);
}

void* operator new(std::size_t size, std::align_val_t alignment) {
  heap_bytes += size;
  const auto step = static_cast<std::size_t>(alignment);
  return std::aligned_alloc(step, (size + step - 1) / step * step);
}

int main(int count, char** arguments) {
  const std::string path = arguments[1];
  const auto mode = std::string(arguments[2]) == "mapped" ? extension::Module::LoadMode::Mmap
                                                          : extension::Module::LoadMode::File;
  std::vector<std::uint8_t> scratch(std::stoul(arguments[4]));
  OpenModule module(path, std::vector<std::string>(arguments + 5, arguments + count), mode,
                    /*event_tracer=*/nullptr, /*memory_allocator=*/nullptr,
                    std::make_unique<runtime::MemoryAllocator>(scratch.size(), scratch.data()));
  heap_bytes = 0;
  if (const Error error = module.load_forward(); error != Error::Ok) return static_cast<int>(error);
  runtime::Method& method = module.forward_method();
  const std::size_t loading = heap_bytes - *method.method_meta().memory_planned_buffer_size(0);

  const int columns = method.method_meta().input_tensor_meta(0)->sizes()[1];
  const auto x = extension::ones({std::stoi(arguments[3]), columns});
  // The first call of a process starts the thread pool, and asks what the processor has.
  for (int round = 0; round < 2; ++round) {
    if (const Error error = method.set_input(*x, 0); error != Error::Ok)
      return static_cast<int>(error);
    heap_bytes = 0;
    if (const Error error = method.execute(); error != Error::Ok) return static_cast<int>(error);
  }
  const std::size_t executing = heap_bytes;
  const auto& y = method.get_output(0).toTensor();
  const auto* const values = y.const_data_ptr<float>();
  std::printf("%.17g %zu %zu\n", std::accumulate(values, values + y.numel(), 0.0), loading,
              executing);
}
