// The operator that `lower` makes of a linear layer between PyTorch's int8 quantisers.
#include <optional>
#include <vector>

#include "core/errors.h"
#include "edge/linear.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {
namespace {

// Copies the scales or zero points of x, which a program may hold in either of two types.
template <typename Wide, typename Narrow>
std::vector<Wide> widen(std::string_view name, const Tensor& given, ScalarType wide,
                        ScalarType narrow) {
  const ScalarType type = given.scalar_type();
  require(type == wide || type == narrow, "linear: ", name, " must be ", TypeName{narrow}, " or ",
          TypeName{wide}, ", got ", TypeName{type});
  require_storage("linear", name, given);
  const Tensor tensor = given.is_contiguous() ? given : contiguous_copy(given);
  const auto copy = [](auto values) { return std::vector<Wide>(values.begin(), values.end()); };
  return type == wide ? copy(elements<const Wide>(tensor)) : copy(elements<const Narrow>(tensor));
}

// x is int8 with its scales, or floats to quantise: by those, or else by each token's own range.
// `dtype` is the bias's, and y's unless it `returns_codes`. With a `y_scale`, y is rounded to int8.
Tensor edge_linear(const Tensor& x, const Tensor& packed, const Text& layout, std::int64_t n,
                   const OptionalTensor& bias, const std::optional<Text>& activation,
                   ScalarType dtype, const OptionalTensor& scales,
                   const OptionalTensor& zero_points, std::optional<double> y_scale,
                   std::int64_t y_zero_point, bool returns_codes) {
  for (const OptionalTensor& operand : {OptionalTensor(x), scales, zero_points}) {
    if (!operand) continue;
    require(operand->is_cpu(), "linear: a lowered program runs on the CPU, got an operand on ",
            DeviceOf{*operand});
  }
  BoundRows rows("linear", x);
  edge::LinearCall call{.weight = rows.weight(packed, layout),
                        .type = float_type("linear", "the dtype of x", dtype),
                        .returns_codes = returns_codes};
  const WeightInfo& info = call.weight.layout.info;
  require(n == info.n, "linear: n must be the weight's N = ", info.n, ", got ", n);
  require(scales.has_value() == zero_points.has_value(),
          "linear: x must have both scales and zero points or neither, got one of them");
  require(y_zero_point == static_cast<std::int8_t>(y_zero_point),
          "linear: the zero point of y must be from -128 to 127, got ", y_zero_point);

  if (scales && x.scalar_type() == ScalarType::Char) {
    call.x = rows.sized(info.k, call.type);
    call.x_codes = rows.array<std::int8_t>("x", x, ScalarType::Char, "[..., K]", x.sizes());
  } else {
    call.x = rows.floats(info.k);
  }
  std::vector<double> wide_scales;
  std::vector<std::int64_t> wide_zero_points;
  if (scales && zero_points) {
    wide_scales =
        widen<double, float>("the scales of x", *scales, ScalarType::Double, ScalarType::Float);
    wide_zero_points = widen<std::int64_t, std::int32_t>("the zero points of x", *zero_points,
                                                         ScalarType::Long, ScalarType::Int);
    call.x_scales = {wide_scales, wide_zero_points};
  }
  call.epilogue = rows.epilogue(call.type, {bias, activation}, "[N]", {n});
  if (y_scale) {
    call.epilogue.output_scale = {static_cast<float>(*y_scale),
                                  static_cast<std::int32_t>(y_zero_point)};
  }
  Tensor y = rows.allocate(output_columns(n, call.epilogue.activation),
                           returns_codes ? ScalarType::Char : dtype);
  call.y = y.mutable_data_ptr();
  edge::linear(call, rows.context());
  return y;
}

}  // namespace

// Saved programs name this operator, so its arguments must keep their meaning.
STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def(
      "edge_linear(Tensor x, Tensor packed, str layout, int n, Tensor? bias, str? activation, "
      "ScalarType dtype, Tensor? scales, Tensor? zero_points, float? y_scale, int y_zero_point, "
      "bool returns_codes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("edge_linear", TORCH_BOX(&edge_linear));
}

// The operator is registered for CUDA only so that it can say why it does not run there.
STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("edge_linear", TORCH_BOX(&edge_linear));
}

}  // namespace needlefish::binding
