#include "api/run.h"

#include "api/backend.h"
#include "api/checks.h"

namespace needlefish {

void run(const Gemm& call, const Context& context, std::string_view configuration) {
  check_linear(call, context);
  if (call.x.rows > 0) backend_of(context.family).linear(call, context, configuration);
}

// The offsets must be checked even if x has no rows.
void run(const GroupedGemm& call, const Context& context, std::string_view configuration) {
  check_grouped_linear(call, context);
  backend_of(context.family).grouped_linear(call, context, configuration);
}

void run(const ExpertBlockCall& call, const Context& context) {
  check_expert_block(call, context);
  if (call.x.rows > 0) backend_of(context.family).expert_block(call, context);
}

void run(const EmbeddingCall& call, const Context& context) {
  check_embedding(call, context);
  if (!call.indices.empty()) backend_of(context.family).embedding(call, context);
}

void linear(const LinearCall& call, const Context& context) { run(gemm_of(call), context); }

void grouped_linear(const GroupedCall& call, const Context& context) {
  run(gemm_of(call), context);
}

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context) {
  check_quantize_activations(x, weight, out, context);
  if (x.rows > 0) backend_of(context.family).quantize_activations(x, weight, out, context);
}

}  // namespace needlefish
