// Private operators for calibration. Every tensor here is in host memory.
#include <tuple>

#include "core/codes.h"
#include "core/errors.h"
#include "core/feedback_rounding.h"
#include "torch/arguments.h"

namespace needlefish::binding {
namespace {

void check_tensor(std::string_view name, const Tensor& tensor, ScalarType type,
                  std::int64_t dimensions) {
  require(tensor.scalar_type() == type && tensor.dim() == dimensions && tensor.is_contiguous(),
          "round_tiles: ", name, " must be a contiguous ", TypeName{type}, " tensor of ",
          dimensions, " dimensions, got ", TypeName{tensor.scalar_type()}, " ", ShapeOf{tensor});
}

// The value of each code, before any zero point or scale.
Tensor code_values(const Text& scheme) {
  const WeightElement element = Scheme::parse(scheme).weight;
  require(element != WeightElement::kFloat, "only quantised weights have codes, got floats");
  Tensor table = allocate({largest_code(element) + 1}, ScalarType::Float);
  std::uint8_t code = 0;
  for (float& value : elements<float>(table)) value = code_value(traits_of(element), code++);
  return table;
}

std::tuple<Tensor, Tensor> round_on_cpu(const Text& scheme, const Tensor& targets,
                                        const OptionalTensor& keep, const Tensor& pivots,
                                        const OptionalTensor& feedback, const Tensor& steps,
                                        const Tensor& zero_points) {
  check_tensor("targets", targets, ScalarType::Float, 3);
  if (keep) check_tensor("keep", *keep, ScalarType::Bool, 3);
  check_tensor("pivots", pivots, ScalarType::Float, 2);
  if (feedback) check_tensor("feedback", *feedback, ScalarType::Float, 3);
  check_tensor("steps", steps, ScalarType::Float, 3);
  check_tensor("zero_points", zero_points, ScalarType::Float, 3);
  const Tiles tiles{.count = targets.size(0),
                    .rows = targets.size(1),
                    .columns = targets.size(2),
                    .grids = steps.size(2),
                    .targets = elements<const float>(targets),
                    .keep = elements<const bool>(keep),
                    .pivots = elements<const float>(pivots),
                    .feedback = elements<const float>(feedback),
                    .steps = elements<const float>(steps),
                    .zero_points = elements<const float>(zero_points)};
  Tensor values = allocate(targets.sizes(), ScalarType::Float);
  Tensor choices = allocate({tiles.count, tiles.rows}, ScalarType::Long);
  round_tiles(Scheme::parse(scheme).weight, tiles, elements<float>(values),
              elements<std::int64_t>(choices), torch_threads);
  return {values, choices};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_code_values(str scheme) -> Tensor");
  library.def(
      "_round_tiles(str scheme, Tensor targets, Tensor? keep, Tensor pivots, Tensor? feedback, "
      "Tensor steps, Tensor zero_points) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_code_values", TORCH_BOX(&code_values));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_round_tiles", TORCH_BOX(&round_on_cpu));
}

}  // namespace needlefish::binding
