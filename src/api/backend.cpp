#include "api/backend.h"

#include "core/errors.h"
#include "cpu/backend.h"
#include "vulkan/backend.h"

#ifdef NEEDLEFISH_HAS_CUDA
#include "cuda/backend.h"
#endif

namespace needlefish {
namespace {

constexpr Backend kCpu{.capabilities = cpu::kCapabilities,
                       .layout_version = cpu::kLayoutVersion,
                       .packed_bytes = cpu::packed_bytes,
                       .pack = cpu::pack,
                       .pack_as_read = cpu::pack_as_read,
                       .unpack = cpu::unpack,
                       .embedding = cpu::embedding,
                       .linear = cpu::linear,
                       .quantize_activations = cpu::quantize_activations,
                       .grouped_linear = cpu::grouped_linear,
                       .expert_block = cpu::expert_block};

#ifdef NEEDLEFISH_HAS_CUDA
constexpr Backend kCuda{.capabilities = cuda::kCapabilities,
                        .layout_version = cuda::kLayoutVersion,
                        .packed_bytes = cuda::packed_bytes,
                        .pack = cuda::pack,
                        .pack_as_read = cuda::pack_as_read,
                        .unpack = cuda::unpack,
                        .embedding = cuda::embedding,
                        .linear = cuda::linear,
                        .quantize_activations = cuda::quantize_activations,
                        .grouped_linear = cuda::grouped_linear,
                        .expert_block = cuda::expert_block};
#endif

template <typename... Arguments>
void refuse_pointers(Arguments... /*unused*/) {
  refuse("a Context cannot be for vulkan; record linear layers with needlefish/vulkan.h");
}

constexpr Backend kVulkan{.capabilities = vulkan::kCapabilities,
                          .layout_version = vulkan::kLayoutVersion,
                          .check_supported = vulkan::check_supported,
                          .packed_bytes = vulkan::packed_bytes,
                          .pack = vulkan::pack,
                          .unpack = vulkan::unpack,
                          .embedding = refuse_pointers,
                          .linear = refuse_pointers,
                          .quantize_activations = refuse_pointers,
                          .grouped_linear = refuse_pointers,
                          .expert_block = refuse_pointers};

}  // namespace

const Backend& backend_of(DeviceFamily family) {
  switch (family) {
    case DeviceFamily::kCpu:
      return kCpu;
    case DeviceFamily::kCuda:
#ifdef NEEDLEFISH_HAS_CUDA
      return kCuda;
#else
      refuse("the device cannot be cuda in a build without NEEDLEFISH_BUILD_CUDA");
#endif
    case DeviceFamily::kVulkan:
      return kVulkan;
  }
  refuse("the device must be a DeviceFamily, got the number ", static_cast<int>(family));
}

const Capabilities& capabilities_of(DeviceFamily family) { return backend_of(family).capabilities; }

}  // namespace needlefish
