// The back end's entry points for running a layer.
#include "core/errors.h"
#include "cuda/backend.h"
#include "cuda/chooser.h"
#include "cuda/kernel_text.h"
#include "cuda/launch.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/tilings.h"

namespace needlefish::cuda {
namespace {

// Leaves room for a last tile, in the 32-bit coordinates of the kernels and the copy engine.
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

Problem problem_on(int device, const PackedLayout& layout, std::int64_t m, bool fast_accum) {
  require(m <= kMaxRows, "linear: on a GPU, x may have at most ", kMaxRows, " rows, got ", m);
  return problem_of(layout, m, fast_accum, device_info(device).multiprocessors,
                    architecture_of(device));
}

layout::Tiling tiling_named(std::string_view name, const Problem& problem) {
  for (const layout::Tiling& tiling : tilings_for(problem.operands, problem.architecture)) {
    if (name_of(tiling) == name) return tiling;
  }
  refuse("linear: the configuration must be one of this weight's, got ", Quoted{name});
}

}  // namespace

void linear(const LinearCall& call, const Context& context, std::string_view configuration) {
  const PackedLayout& layout = call.weight.layout;
  Problem problem = problem_on(context.device, layout, call.x.rows, call.fast_accum);
  // Nothing says that the caller's own codes are 2:4.
  if (call.quantized_x.codes != nullptr) problem.operands.x_is_pruned = false;
  const Plan plan = configuration.empty()
                        ? choose_plan(problem)
                        : plan_with(tiling_named(configuration, problem), problem);
  launch_linear(call, Sections(layout), plan, problem.architecture, context);
}

std::vector<std::string> configurations(const PackedLayout& layout, int device, bool fast_accum) {
  const Problem problem = problem_on(device, layout, 1, fast_accum);
  std::vector<std::string> names;
  for (const layout::Tiling& tiling : tilings_for(problem.operands, problem.architecture)) {
    names.push_back(name_of(tiling));
  }
  return names;
}

std::string chosen_configuration(const PackedLayout& layout, std::int64_t m, int device,
                                 bool fast_accum) {
  require(m >= 1, "linear: a configuration is chosen for one row or more, got ", m);
  return name_of(choose_plan(problem_on(device, layout, m, fast_accum)).tiling);
}

void precompile(const PackedLayout& layout, FloatType x_type, std::string_view configuration,
                int device, bool fast_accum) {
  const Problem problem = problem_on(device, layout, 1, fast_accum);
  const LinearCall call{
      .x = {.type = x_type}, .weight = {.layout = layout}, .fast_accum = fast_accum};
  compile_cached(linear_source(operands_of(call, Sections(layout)),
                               tiling_named(configuration, problem), problem.architecture));
}

}  // namespace needlefish::cuda
