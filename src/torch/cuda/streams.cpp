#include "torch/streams.h"

#include <dlfcn.h>

#include <cstdint>
#include <mutex>
#include <set>
#include <stdexcept>
#include <vector>

#include "cuda/runtime/driver.h"

namespace needlefish::binding {
namespace {

std::mutex addresses_mutex;
std::set<std::int64_t> addresses;

bool is_being_captured(void* stream) {
  if (stream == nullptr) return false;  // The default stream cannot be captured.
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  // The launch that follows reports a bad stream.
  return cuda::driver().capture_status(static_cast<CUstream>(stream), &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Returns the addresses that were recorded since the last call.
std::vector<std::int64_t> take_captured_addresses() {
  const std::scoped_lock lock(addresses_mutex);
  std::vector<std::int64_t> taken(addresses.begin(), addresses.end());
  addresses.clear();
  return taken;
}

}  // namespace

// The function is looked up on first use, because a CPU build of PyTorch has no libtorch_cuda.
void* current_cuda_stream(int device) {
  using GetStream = AOTITorchError (*)(std::int32_t device, void** stream);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("linear: this PyTorch is not a CUDA build");
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
}

void note_if_captured(const Tensor& packed, const Context& context) {
  if (!is_being_captured(context.stream)) return;
  const auto data = reinterpret_cast<std::intptr_t>(packed.const_data_ptr());
  const std::scoped_lock lock(addresses_mutex);
  addresses.insert(data - packed.storage_offset());  // Its elements are bytes.
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_take_captured_addresses", TORCH_BOX(&take_captured_addresses));
}

}  // namespace needlefish::binding
