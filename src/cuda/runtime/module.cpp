#include "cuda/runtime/module.h"

#include <stdexcept>
#include <string>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/nvrtc_library.h"

namespace needlefish::cuda {
namespace {

// Loading allocates device memory, which a capture in the global or thread-local mode forbids.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(driver_.exchange_capture_mode(&mode_), "relaxing stream capture"); }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// A driver loads the code of any compiler up to its own major version.
void check_driver_matches_compiler() {
  if (nvrtc().version / 1000 > driver().version / 1000) {
    throw std::runtime_error(
        "the NVIDIA driver is too old: it supports CUDA " + cuda_version_name(driver().version) +
        ", but " + nvrtc_path().string() + " is NVRTC " + cuda_version_name(nvrtc().version) +
        ". Update the driver, or set NEEDLEFISH_NVRTC to an older NVRTC");
  }
}

}  // namespace

CUkernel load_kernel(const KernelSource& source, int shared_bytes, Carveout carveout) {
  const Driver& api = driver();
  const CompiledKernel kernel = compile_cached(source);
  const std::string what = "loading " + source.entry + " for " + source.architecture;

  const RelaxedCapture relaxed;
  const auto check_loading = [&](CUresult result) {
    if (result != CUDA_SUCCESS) check_driver_matches_compiler();  // Only now: it opens NVRTC.
    check(result, what.c_str());
  };
  CUlibrary library = nullptr;
  check_loading(
      api.load_library(&library, kernel.image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  CUkernel handle = nullptr;
  check_loading(api.library_kernel(&handle, library, source.entry.c_str()));
  CUfunction in_this_context = nullptr;  // Loaded now, and not by a launch that is being captured.
  check_loading(api.kernel_function(&in_this_context, handle));
  check_loading(api.set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         shared_bytes, handle, current_device()));
  if (carveout == Carveout::kMostShared) {
    check_loading(api.set_kernel_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                           CU_SHAREDMEM_CARVEOUT_MAX_SHARED, handle,
                                           current_device()));
  }
  return handle;
}

}  // namespace needlefish::cuda
