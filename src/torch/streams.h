// PyTorch's CUDA streams. cuda/streams.cpp defines these, or without_cuda.cpp if CUDA is off.
#pragma once

#include "needlefish/context.h"
#include "torch/arguments.h"

namespace needlefish::binding {

void* current_cuda_stream(int device);

// Records the address of the weight's storage if a CUDA graph is capturing the context's stream.
// Python reads these addresses, so that it never replaces a weight that a graph uses.
void note_if_captured(const Tensor& packed, const Context& context);

}  // namespace needlefish::binding
