// The operator that `lower` makes of a linear layer between PyTorch's int8 quantisers.
#include <algorithm>
#include <optional>
#include <vector>

#include "api/run.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "cpu/tokens.h"
#include "torch/bound_rows.h"
#include "torch/edge_tokens.h"

namespace needlefish::binding {
namespace {

Tensor dense(const Tensor& tensor) {
  require_storage("linear", "x and its scales", tensor);
  return tensor.is_contiguous() ? tensor : contiguous_copy(tensor);
}

void for_each_range(std::int64_t rows, std::int64_t columns, const RangeTask& task) {
  run_parallel(rows * columns < cpu::kLeastParallelInputs ? ParallelFor() : torch_threads, rows,
               task);
}

// One for all tokens, or one for each.
class GivenScales {
 public:
  GivenScales(const Tensor& scales, const Tensor& zero_points, std::int64_t rows)
      : scales_(widen<double, float>("scales", scales, ScalarType::Double, ScalarType::Float)),
        zero_points_(widen<std::int64_t, std::int32_t>("zero points", zero_points, ScalarType::Long,
                                                       ScalarType::Int)) {
    require(scales_.size() == zero_points_.size() &&
                (scales_.size() == 1 || std::ssize(scales_) == rows),
            "linear: x must have one scale and zero point, or one for each of its ", rows,
            " rows, got ", ShapeOf{scales}, " and ", ShapeOf{zero_points});
    for (const std::int64_t zero_point : zero_points_) {
      require(zero_point == static_cast<std::int8_t>(zero_point),
              "linear: the zero points of x must be from -128 to 127, got ", zero_point);
    }
  }

  [[nodiscard]] EdgeScale at(std::int64_t row) const {
    const std::int64_t index = scales_.size() == 1 ? 0 : row;
    return {scales_[index], static_cast<std::int32_t>(zero_points_[index])};
  }

 private:
  template <typename Wide, typename Narrow>
  static std::vector<Wide> widen(std::string_view name, const Tensor& given, ScalarType wide,
                                 ScalarType narrow) {
    const ScalarType type = given.scalar_type();
    require(type == wide || type == narrow, "linear: the ", name, " of x must be ",
            TypeName{narrow}, " or ", TypeName{wide}, ", got ", TypeName{type});
    const Tensor tensor = dense(given);
    const auto copy = [](auto values) { return std::vector<Wide>(values.begin(), values.end()); };
    return type == wide ? copy(elements<const Wide>(tensor)) : copy(elements<const Narrow>(tensor));
  }

  std::vector<double> scales_;
  std::vector<std::int64_t> zero_points_;
};

struct Tokens {
  Tensor codes;
  Tensor scales;
  Tensor zero_points;
};

// `x` is contiguous and has a last dimension, which is not empty.
Tokens make_tokens(const Tensor& x, const std::optional<GivenScales>& given) {
  const std::int64_t k = x.sizes().back();
  const std::int64_t rows = x.numel() / k;
  std::optional<FloatType> type;  // Unless it is codes already.
  if (!given || x.scalar_type() != ScalarType::Char)
    type = float_type("linear", "x", x.scalar_type());
  std::vector<std::int64_t> per_token = x.sizes().vec();
  per_token.back() = 1;
  Tokens tokens{type ? allocate(x.sizes(), ScalarType::Char) : x,
                allocate(per_token, ScalarType::Float), allocate(per_token, ScalarType::Int)};
  const void* const data = x.const_data_ptr();
  const auto codes = type ? elements<std::uint8_t>(tokens.codes) : std::span<std::uint8_t>();
  const std::span scales = elements<float>(tokens.scales);
  const std::span zero_points = elements<std::int32_t>(tokens.zero_points);
  for_each_range(rows, type ? k : 1, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(type ? k : 0);
    for (std::int64_t row = begin; row < end; ++row) {
      EdgeScale scale = given ? given->at(row) : EdgeScale{};
      if (type) {
        load_floats(data, *type, row * k, 1, values);
        scale = given ? quantize_per_tensor(values, scale, codes.subspan(row * k, k))
                      : quantize_per_token(values, *type, codes.subspan(row * k, k));
      }
      scales[row] = static_cast<float>(scale.scale);
      zero_points[row] = scale.zero_point;
    }
  });
  return tokens;
}

Tensor dequantize_output(const Tensor& y, OutputScale output, FloatType type) {
  Tensor floats = allocate(y.sizes(), scalar_type(type));
  void* const data = floats.mutable_data_ptr();
  const std::span codes = elements<const std::int8_t>(y);
  const std::int64_t n = y.sizes().back();
  for_each_range(y.numel() / n, n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(n);
    for (std::int64_t row = begin; row < end; ++row) {
      std::ranges::transform(codes.subspan(row * n, n), values.begin(), [output](std::int8_t code) {
        return static_cast<float>(code - output.zero_point) * output.scale;
      });
      store_floats(data, type, row * n, values);
    }
  });
  return floats;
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
  const WeightInfo info = PackedLayout::parse(layout).info;
  require(x.dim() >= 1 && x.sizes().back() == info.k,
          "linear: x must be [..., K] with K = ", info.k, ", got ", ShapeOf{x});
  require(n == info.n, "linear: n must be the weight's N = ", info.n, ", got ", n);
  require(scales.has_value() == zero_points.has_value(),
          "linear: x must have both scales and zero points or neither, got one of them");
  require(y_scale || !returns_codes, "linear: an int8 y needs a scale, got None");
  require(y_zero_point == static_cast<std::int8_t>(y_zero_point),
          "linear: the zero point of y must be from -128 to 127, got ", y_zero_point);

  std::optional<GivenScales> given;
  if (scales && zero_points) given.emplace(*scales, *zero_points, x.numel() / info.k);
  const Tokens tokens = make_tokens(dense(x), given);
  BoundRows rows("linear", tokens.codes);
  Gemm call = rows.gemm(packed, layout,
                        {.bias = bias,
                         .activation = activation,
                         .tokens = TokenTensors{tokens.scales, tokens.zero_points, dtype}});
  std::optional<OutputScale>& output = call.options.epilogue.output_scale;
  if (y_scale) output = {static_cast<float>(*y_scale), static_cast<std::int32_t>(y_zero_point)};
  const Tensor y = rows.allocate(output_columns(call.weight.layout, call.options),
                                 output ? ScalarType::Char : dtype);
  call.y = y.mutable_data_ptr();
  run(call, rows.context());
  return output && !returns_codes ? dequantize_output(y, *output, call.x.type) : y;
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

// Only to say that it does not run there.
STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("edge_linear", TORCH_BOX(&edge_linear));
}

}  // namespace needlefish::binding
