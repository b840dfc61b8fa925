#include "api/backend.h"

#include "core/errors.h"
#include "cpu/backend.h"

#ifdef NEEDLEFISH_HAS_CUDA
#include "cuda/backend.h"
#endif

namespace needlefish {

const Backend& backend_of(DeviceFamily family) {
  static constexpr Backend kCpu{cpu::kLayoutVersion, cpu::packed_bytes, cpu::pack,
                                cpu::unpack,         cpu::linear,       cpu::quantize_activations,
                                cpu::grouped_linear, cpu::expert_block};
  if (family == DeviceFamily::kCpu) return kCpu;
#ifdef NEEDLEFISH_HAS_CUDA
  static constexpr Backend kCuda{
      cuda::kLayoutVersion, cuda::packed_bytes,         cuda::pack,           cuda::unpack,
      cuda::linear,         cuda::quantize_activations, cuda::grouped_linear, cuda::expert_block};
  return kCuda;
#else
  refuse("the device must be cpu in a build without NEEDLEFISH_BUILD_CUDA, got ", family);
#endif
}

}  // namespace needlefish
