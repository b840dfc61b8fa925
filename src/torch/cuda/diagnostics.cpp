// Private operators that describe this machine's GPUs, for the command line. Each throws an error
// that says what is missing.
#include <cstdint>
#include <string>
#include <tuple>

#include "core/errors.h"
#include "cuda/runtime/architecture.h"
#include "cuda/runtime/cache_eviction.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/nvrtc_library.h"
#include "torch/arguments.h"

namespace needlefish::binding {
namespace {

// Returns NVRTC's version and its file.
std::tuple<std::string, std::string> describe_nvrtc() {
  return {cuda::cuda_version_name(cuda::nvrtc().version), cuda::nvrtc_path().native()};
}

// Returns the newest CUDA that the driver supports, and its number of GPUs.
std::tuple<std::string, std::int64_t> describe_driver() {
  return {cuda::cuda_version_name(cuda::driver().version), cuda::driver().device_count};
}

std::string describe_gpu(std::int64_t device) {
  const cuda::DeviceInfo& info = cuda::device_info(static_cast<int>(device));
  cuda::architecture_of(static_cast<int>(device));  // Refuses a GPU that the kernels cannot use.
  return concatenate(info.name, ", sm_", info.major, info.minor, ", ", info.multiprocessors,
                     " multiprocessors");
}

std::string cache_directory() { return cuda::cache_directory().native(); }

// Returns the bytes that could not be removed.
std::int64_t clear_cache() {
  return static_cast<std::int64_t>(cuda::evict_down_to(cuda::cache_directory(), 0));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_nvrtc", TORCH_BOX(&describe_nvrtc));
  library.impl("_describe_driver", TORCH_BOX(&describe_driver));
  library.impl("_describe_gpu", TORCH_BOX(&describe_gpu));
  library.impl("_cache_directory", TORCH_BOX(&cache_directory));
  library.impl("_clear_cache", TORCH_BOX(&clear_cache));
}

}  // namespace needlefish::binding
