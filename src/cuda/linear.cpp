// The back end's entry points for running a layer.
#include "core/errors.h"
#include "cuda/backend.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/readable_x.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/tilings.h"

namespace needlefish::cuda {
namespace {

// A product with a contiguous x and no data, which can be planned but not run. The type of x plays
// no part in which tilings there are, or in which is quickest.
Product outline_of(const PackedLayout& layout, const GemmOptions& options, std::int64_t m,
                   FloatType x_type = FloatType::kBFloat16) {
  return product_of(Gemm{.x = {nullptr, x_type, m, layout.info.k, layout.info.k},
                         .weight = {.layout = layout},
                         .options = options});
}

}  // namespace

void linear(const Gemm& call, const Context& context, std::string_view configuration) {
  run_product(product_of(call), context, configuration);
}

void grouped_linear(const GroupedGemm& call, const Context& context,
                    std::string_view configuration) {
  if (call.x.rows > 0) run_product(product_of(call), context, configuration);
}

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context) {
  const Architecture architecture = architecture_of(context.device);
  const ContextGuard guard(context.device);
  quantize_into(out, x, weight, architecture, context);
}

std::vector<std::string> configurations(const PackedLayout& layout, const GemmOptions& options,
                                        int device, bool is_grouped) {
  Product product = outline_of(layout, options, 1);
  product.operands.is_grouped = is_grouped;
  return configurations(problem_of(product, {.device = device}));
}

std::string chosen_configuration(const PackedLayout& layout, const GemmOptions& options,
                                 std::int64_t m, const Context& context) {
  require(m >= 1, "linear: a configuration is chosen for one row or more, got ", m);
  return name_of(choose_plan(problem_of(outline_of(layout, options, m), context)).tiling);
}

void precompile(const PackedLayout& layout, const GemmOptions& options, FloatType x_type,
                std::string_view configuration, int device) {
  const Problem problem = problem_of(outline_of(layout, options, 1, x_type), {.device = device});
  compile_cached(linear_source(problem.operands, plan_named(configuration, problem).tiling,
                               problem.architecture));
}

}  // namespace needlefish::cuda
