// Compiles a kernel through NVRTC. Needs no GPU or driver; threads may compile side by side.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

struct CompiledKernel {
  std::string image;  // A cubin or, for a "compute_" architecture, PTX.
  std::string log;    // With ptxas's count of registers and spills, and its performance warnings.
};

// The options that decide what `source` compiles to.
std::vector<std::string> compiler_options(const KernelSource& source);

// Throws std::runtime_error, with the compiler's log, if the source does not compile.
CompiledKernel compile(const KernelSource& source);

}  // namespace needlefish::cuda
