// Loading turns a kernel's source into a handle that can be launched.
#pragma once

#include <cuda.h>

#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

// An SM changes its split between L1 and shared memory only when it is empty. The next kernel's
// blocks can therefore join this one's only if it already has the split that they need.
enum class Carveout { kDefault, kMostShared };

// Loads the kernel for the life of the process. It may take `shared_bytes` of dynamic shared memory
// in any context of the current one's GPU. Safe while any stream is being captured into a graph.
CUkernel load_kernel(const KernelSource& source, int shared_bytes,
                     Carveout carveout = Carveout::kDefault);

}  // namespace needlefish::cuda
