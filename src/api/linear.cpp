#include "needlefish/linear.h"

#include "api/backend.h"
#include "api/checks.h"

namespace needlefish {

void linear(const LinearCall& call, const Context& context) {
  check_linear(call, context);
  if (call.x.rows > 0) backend_of(context.family).linear(call, context);
}

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context) {
  check_quantize_activations(x, weight, out, context);
  if (x.rows > 0) backend_of(context.family).quantize_activations(x, weight, out, context);
}

}  // namespace needlefish
