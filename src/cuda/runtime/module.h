// Loading turns a kernel's source into a handle that can be launched.
#pragma once

#include <cuda.h>

#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

// Loads the kernel for the life of the process. It may take `shared_bytes` of dynamic shared memory
// in any context of the current one's GPU. Safe while any stream is being captured into a graph.
CUkernel load_kernel(const KernelSource& source, int shared_bytes);

}  // namespace needlefish::cuda
