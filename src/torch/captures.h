// Tells Python which packed weights a CUDA graph reads, so that it never replaces one unseen.
#pragma once

#include "needlefish/context.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// Records the address of the weight's storage if the context's stream is being captured.
void note_if_captured(const Tensor& packed, const Context& context);

}  // namespace needlefish::binding
