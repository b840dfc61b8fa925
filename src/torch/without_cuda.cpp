// What stands in for cuda/ in a build without NEEDLEFISH_BUILD_CUDA. Such a build has no kernel
// cache and takes part in no CUDA graph. Any other request for a GPU says why it cannot be met.
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "torch/arguments.h"
#include "torch/streams.h"

namespace needlefish::binding {
namespace {

[[noreturn]] void fail() {
  throw std::runtime_error("needlefish was built without NEEDLEFISH_BUILD_CUDA");
}

void failing_operator(StableIValue* /*stack*/, std::uint64_t /*inputs*/,
                      std::uint64_t /*outputs*/) {
  fail();
}

std::string cache_directory() { return ""; }

std::int64_t clear_cache() { return 0; }

std::vector<std::int64_t> take_captured_addresses() { return {}; }

}  // namespace

void* current_cuda_stream(int /*device*/) { fail(); }

void note_if_captured(const Tensor& /*packed*/, const Context& /*context*/) {}

// The operators that are left out here are called only on a weight that is packed for a GPU.
STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  for (const char* name : {"_describe_nvrtc", "_describe_driver", "_describe_gpu",
                           "_possible_kernels", "_fits_slots", "_foreign_linear_into"}) {
    library.impl(name, failing_operator);
  }
  library.impl("_cache_directory", TORCH_BOX(&cache_directory));
  library.impl("_clear_cache", TORCH_BOX(&clear_cache));
  library.impl("_take_captured_addresses", TORCH_BOX(&take_captured_addresses));
}

}  // namespace needlefish::binding
