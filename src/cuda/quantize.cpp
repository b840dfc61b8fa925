#include <stdexcept>

#include "cuda/backend.h"

namespace needlefish::cuda {

void quantize_activations(const MatrixView& /*x*/, const PackedView& /*weight*/,
                          const ActivationBuffers& /*out*/, const Context& /*context*/) {
  throw std::runtime_error("quantize_activations: there is no GPU kernel for it");
}

}  // namespace needlefish::cuda
