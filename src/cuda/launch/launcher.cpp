#include "cuda/launch/launcher.h"

#include <array>
#include <stdexcept>

#include "core/errors.h"

namespace needlefish::cuda {

void launch(CUkernel kernel, const LaunchShape& shape, void** parameters,
            const Architecture& architecture, const Context& context) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  // Every kernel calls wait_for_previous_kernel(). Older drivers cannot capture the overlap.
  constexpr int kFirstToCaptureOverlaps = 12030;
  if (architecture.overlaps_launches() && driver().version >= kFirstToCaptureOverlaps) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                              .gridDimY = static_cast<unsigned>(shape.parts),
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = static_cast<CUstream>(context.stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  // The driver takes either. A CUkernel runs in the context of the stream.
  auto* const function = reinterpret_cast<CUfunction>(kernel);
  const CUresult result = driver().launch_kernel(&config, function, parameters, nullptr);
  if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) {
    throw std::runtime_error(
        concatenate("linear: the current CUDA context cannot run clusters of ", shape.cluster,
                    " blocks; split the SMs of a green context without IGNORE_SM_COSCHEDULING"));
  }
  check(result, "launching linear");
}

std::byte* allocate_scratch(std::int64_t bytes, const Context& context) {
  if (bytes == 0) return nullptr;
  require(static_cast<bool>(context.allocate_scratch), "linear: this call needs ", bytes,
          " bytes of scratch memory, so the context needs allocate_scratch, got none");
  return static_cast<std::byte*>(context.allocate_scratch(bytes));
}

}  // namespace needlefish::cuda
