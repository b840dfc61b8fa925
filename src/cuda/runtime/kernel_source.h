// What the run-time compiler is given.
#pragma once

#include <string>

namespace needlefish::cuda {

struct KernelSource {
  std::string entry;         // The name of the `extern "C" __global__` function in `text`.
  std::string text;          // Includes embedded headers, as "kernels/..." and "layout/...".
  std::string architecture;  // As in "sm_90a", or "compute_80" for PTX.
};

}  // namespace needlefish::cuda
