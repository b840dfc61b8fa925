#include "edge/linear.h"

#include <algorithm>
#include <iterator>

#include "api/checks.h"
#include "api/run.h"
#include "core/buffer.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "cpu/tokens.h"
#include "edge/tokens.h"
#include "needlefish/capabilities.h"

namespace needlefish::edge {
namespace {

// Checks what is used before the product, which checks the rest.
void check(const LinearCall& call, const Context& context) {
  const MatrixView& x = call.x;
  const Scheme& scheme = call.weight.layout.info.scheme;
  require(capabilities_of(context.family).uses_host_memory,
          "linear: a lowered program runs on the CPU, got ", context.family);
  check_operands("linear", x, call.weight, context);
  require(scheme.activation_zero_points,
          "linear: zero points of x need a scheme that ends in -azp, got ", scheme);
  require(call.x_scales || call.x_codes == nullptr, "linear: an int8 x needs scales, got none");
  if (call.x_scales) check_scales(*call.x_scales, x.rows);
  require(call.epilogue.output_scale || !call.returns_codes,
          "linear: an int8 y needs a scale, got none");
  require(x.rows == 0 || ((x.data != nullptr || call.x_codes != nullptr) && call.y != nullptr),
          "linear: x and y must have data, got a null pointer");
}

void for_rows(std::int64_t rows, std::int64_t columns, const Context& context, const auto& task) {
  const ParallelFor this_thread;
  run_parallel(rows * columns < cpu::kLeastParallelInputs ? this_thread : context.parallel_for,
               rows, task);
}

// x as codes, with a scale and a zero point for each row.
class QuantizedRows {
 public:
  QuantizedRows(const LinearCall& call, const Context& context)
      : call_(call),
        scales_(call.x.rows, context.memory),
        zero_points_(call.x.rows, context.memory) {
    const std::int64_t columns = call.x_codes == nullptr ? call.x.columns : 0;  // To quantise.
    codes_ = {call.x.rows * columns, context.memory};
    for_rows(call.x.rows, columns, context, [&](std::int64_t begin, std::int64_t end) {
      const Buffer<float> values(columns, context.memory);
      for (std::int64_t row = begin; row < end; ++row) {
        const Scale scale = quantize(row, values);
        scales_[row] = static_cast<float>(scale.scale);
        zero_points_[row] = scale.zero_point;
      }
    });
  }

  [[nodiscard]] ActivationView view() const {
    const auto* const given = reinterpret_cast<const std::uint8_t*>(call_.x_codes);
    return {given != nullptr ? given : codes_.data(), scales_.data(), zero_points_.data()};
  }

 private:
  // `values` is scratch memory for the row.
  Scale quantize(std::int64_t row, std::span<float> values) {
    const Scale given = call_.x_scales ? scale_of_row(*call_.x_scales, row) : Scale{};
    if (call_.x_codes != nullptr) return given;
    load_row(call_.x, row, values);
    const auto codes = std::span(codes_).subspan(row * values.size(), values.size());
    return call_.x_scales ? quantize_per_tensor(values, given, codes)
                          : quantize_per_token(values, call_.x.type, codes);
  }

  const LinearCall& call_;
  Buffer<std::uint8_t> codes_;
  Buffer<float> scales_;
  Buffer<std::int32_t> zero_points_;
};

// Writes the values of the product's int8 `codes`, which have `columns` in a row, to y.
void dequantize_y(const LinearCall& call, const std::int8_t* codes, std::int64_t columns,
                  OutputScale output, const Context& context) {
  for_rows(call.x.rows, columns, context, [&](std::int64_t begin, std::int64_t end) {
    const Buffer<float> values(columns, context.memory);
    for (std::int64_t row = begin; row < end; ++row) {
      std::ranges::transform(std::span(codes + row * columns, columns), values.begin(),
                             [output](std::int8_t code) {
                               return static_cast<float>(code - output.zero_point) * output.scale;
                             });
      store_floats(call.y, call.type, row * columns, values);
    }
  });
}

}  // namespace

void check_scales(const GivenScales& given, std::int64_t rows) {
  const std::int64_t count = std::ssize(given.scales);
  require(count == std::ssize(given.zero_points) && (count == 1 || count == rows),
          "linear: x must have one scale and zero point, or one for each of its ", rows,
          " rows, got ", count, " and ", given.zero_points.size());
  for (const std::int64_t zero_point : given.zero_points) {
    require(zero_point == static_cast<std::int8_t>(zero_point),
            "linear: the zero points of x must be from -128 to 127, got ", zero_point);
  }
}

Scale scale_of_row(const GivenScales& given, std::int64_t row) {
  const std::int64_t index = given.scales.size() == 1 ? 0 : row;
  return {given.scales[index], static_cast<std::int32_t>(given.zero_points[index])};
}

void linear(const LinearCall& call, const Context& context) {
  check(call, context);
  const QuantizedRows x(call, context);
  Gemm gemm{.x = {.type = call.type, .rows = call.x.rows, .columns = call.x.columns},
            .weight = call.weight,
            .y = call.y,
            .options = {{x.view()}, call.epilogue}};
  const std::optional<OutputScale> output = call.epilogue.output_scale;
  if (!output || call.returns_codes) return run(gemm, context);

  const std::int64_t columns = output_columns(call.weight.layout, gemm.options);
  const Buffer<std::int8_t> codes(call.x.rows * columns, context.memory);
  gemm.y = codes.data();
  run(gemm, context);
  dequantize_y(call, codes.data(), columns, *output, context);
}

}  // namespace needlefish::edge
