// From a kernel's source to a function that can be launched.
#pragma once

#include <cuda.h>

#include "cuda/kernel_source.h"

namespace needlefish::cuda {

// Loads the kernel into the current context for the life of the process, and lets it take
// `shared_bytes` of dynamic shared memory. Safe while any stream is being captured into a graph.
CUfunction load_kernel(const KernelSource& source, int shared_bytes);

}  // namespace needlefish::cuda
