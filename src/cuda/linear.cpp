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

Problem problem_of(const PackedLayout& layout, const Sections& sections, std::int64_t m,
                   int device) {
  require(m <= kMaxRows, "linear: on a GPU, x may have at most ", kMaxRows, " rows, got ", m);
  return {sections.format,
          m,
          layout.info.n,
          sections.strip_records,
          device_info(device).multiprocessors,
          architecture_of(device),
          sections.rows_split_sectors()};
}

layout::Tiling tiling_named(std::string_view name, layout::RecordFormat format,
                            const Architecture& architecture) {
  for (const layout::Tiling& tiling : tilings_for(format, architecture)) {
    if (name_of(tiling) == name) return tiling;
  }
  refuse("linear: the configuration must be one of this weight's, got ", Quoted{name});
}

}  // namespace

void linear(const LinearCall& call, const Context& context, std::string_view configuration) {
  const Sections sections(call.weight.layout);
  const Problem problem = problem_of(call.weight.layout, sections, call.x.rows, context.device);
  const Plan plan =
      configuration.empty()
          ? choose_plan(problem)
          : plan_with(tiling_named(configuration, sections.format, problem.architecture), problem);
  launch_linear(call, sections, plan, problem.architecture, context);
}

std::vector<std::string> configurations(const PackedLayout& layout, int device) {
  std::vector<std::string> names;
  for (const layout::Tiling& tiling :
       tilings_for(Sections(layout).format, architecture_of(device))) {
    names.push_back(name_of(tiling));
  }
  return names;
}

std::string chosen_configuration(const PackedLayout& layout, std::int64_t m, int device) {
  require(m >= 1, "linear: a configuration is chosen for one row or more, got ", m);
  return name_of(choose_plan(problem_of(layout, Sections(layout), m, device)).tiling);
}

void precompile(const PackedLayout& layout, FloatType x_type, std::string_view configuration,
                int device) {
  const Architecture architecture = architecture_of(device);
  const Sections sections(layout);
  const LinearCall call{.x = {.type = x_type}, .weight = {.layout = layout}};
  compile_cached(linear_source(operands_of(call, sections),
                               tiling_named(configuration, sections.format, architecture),
                               architecture));
}

}  // namespace needlefish::cuda
