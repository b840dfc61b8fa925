#include "api/backend.h"

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace needlefish {

const Backend& backend_of(DeviceFamily family) {
  static constexpr Backend kCpu{
      cpu::kLayoutVersion,
      cpu::packed_bytes,
      cpu::pack,
      cpu::unpack,
      [](const LinearCall& call, const Context& context) { cpu::linear(call, context); },
      cpu::quantize_activations};
  static constexpr Backend kCuda{
      cuda::kLayoutVersion,
      cuda::packed_bytes,
      cuda::pack,
      cuda::unpack,
      [](const LinearCall& call, const Context& context) { cuda::linear(call, context); },
      cuda::quantize_activations};
  return family == DeviceFamily::kCpu ? kCpu : kCuda;
}

}  // namespace needlefish
