// The kernels that the tests compile.
//
// On sm_80 and sm_90, every tiling is compiled for the usual operands, and the other formats share
// out the tilings. The other architectures have the kernels of sm_80, so they get a quarter of the
// tilings and the first few formats, which have every codec. NEEDLEFISH_COMPILE_DEPTH=n compiles
// each format n times, on every architecture.
#pragma once

#include <vector>

#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

std::vector<KernelSource> sources_to_compile();

}  // namespace needlefish::cuda
