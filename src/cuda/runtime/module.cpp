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

CUfunction load_kernel(const KernelSource& source, int shared_bytes) {
  const Driver& api = driver();
  const CompiledKernel kernel = compile_cached(source);
  const std::string what = "loading " + source.entry + " for " + source.architecture;

  const RelaxedCapture relaxed;
  CUmodule module = nullptr;
  if (const CUresult loaded = api.load_module(&module, kernel.image.data());
      loaded != CUDA_SUCCESS) {
    check_driver_matches_compiler();  // Only now, because it opens NVRTC.
    check(loaded, what.c_str());
  }
  CUfunction function = nullptr;
  check(api.module_function(&function, module, source.entry.c_str()), what.c_str());
  check(api.set_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   shared_bytes),
        what.c_str());
  return function;
}

}  // namespace needlefish::cuda
