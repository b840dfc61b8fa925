#include "cpu/tokens.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "core/sparsity.h"
#include "core/token_code.h"
#include "cpu/backend.h"
#include "cpu/norm.h"
#include "cpu/packed_layout.h"

namespace needlefish::cpu {
namespace {

using layout::TokenCode;
using layout::TokenScale;

std::optional<TokenScale> read_static_scale(const PackedView& weight) {
  const Scheme& scheme = weight.layout.info.scheme;
  if (!scheme.static_activations) return std::nullopt;
  const Sections sections(weight.layout);
  TokenScale stored{};
  std::memcpy(&stored.scale, &weight.bytes[sections.input_scale], sizeof stored.scale);
  if (scheme.activation_zero_points) {
    std::memcpy(&stored.zero_point, &weight.bytes[sections.input_zero_point],
                sizeof stored.zero_point);
  }
  return stored;
}

}  // namespace

Extremes find_extremes(std::span<const float> values) {
  return row_kernels().find_extremes(values.data(), std::ssize(values));
}

void encode(std::span<const float> values, TokenCode code, float inverse, std::int32_t zero_point,
            std::span<std::uint8_t> codes) {
  if (code == TokenCode::kFp8) {
    std::ranges::transform(values, codes.begin(),
                           [=](float value) { return float_to_e4m3(value * inverse); });
    return;
  }
  row_kernels().encode(values.data(), std::ssize(values),
                       {inverse, zero_point, layout::lowest_code(code), layout::highest_code(code)},
                       codes.data());
}

TokenReader::TokenReader(const MatrixView& x, const PackedView& weight,
                         std::pmr::memory_resource* memory, const Prologue& prologue)
    : x_(x),
      given_(prologue.quantized_x),
      norm_(prologue.norm),
      code_(token_code(weight.layout.info.scheme.activation)),
      asymmetric_(weight.layout.info.scheme.activation_zero_points),
      prunes_(weight.layout.info.scheme.sparsity == Sparsity::kActivations),
      squared_relu_(weight.layout.info.scheme.squared_relu),
      groups_(activation_groups(weight.layout.info)),
      group_size_(groups_ == 1 ? x.columns : weight.layout.info.scheme.activation_group_size),
      static_scale_(read_static_scale(weight)) {
  scales_ = {groups_, memory};
  if (prologue.has_codes()) return;
  values_ = {x.columns, memory};
  codes_ = {x.columns, memory};
}

Token TokenReader::read(std::int64_t row) {
  if (given_.codes != nullptr) return read_given(row);
  load_row(x_, row, values_);
  if (norm_) normalize(values_, *norm_, x_.type);
  if (squared_relu_) {
    for (float& value : values_) value = value < 0 ? 0 : value;  // Keeps a NaN.
  }
  if (prunes_) prune_by_magnitude(values_);
  if (squared_relu_) {
    for (float& value : values_) value = round_to(x_.type, value * value);
  }
  TokenScale scale{};
  for (std::int64_t group = 0; group < groups_; ++group) {
    const std::int64_t first = group * group_size_;
    const std::int64_t count = std::min(group_size_, x_.columns - first);
    scale =
        quantize(std::span(values_).subspan(first, count), std::span(codes_).subspan(first, count));
    scales_[group] = scale.scale;
  }
  return {codes_, scales_, scale.zero_point};
}

Token TokenReader::read_given(std::int64_t row) {
  const std::int32_t zero_point = asymmetric_ ? given_.zero_points[row] : 0;
  require(zero_point == static_cast<std::int8_t>(zero_point),
          "linear: the zero points of x must be from -128 to 127, got ", zero_point, " at row ",
          row);
  for (std::int64_t group = 0; group < groups_; ++group) {
    scales_[group] = given_.scales[scale_index(row, group, groups_, given_.scale_pitch)];
  }
  return {std::span(given_.codes + row * x_.columns, x_.columns), scales_, zero_point};
}

TokenScale TokenReader::quantize(std::span<const float> values,
                                 std::span<std::uint8_t> codes) const {
  const auto [low, high] = find_extremes(values);
  if (!std::isfinite(low) || !std::isfinite(high)) {
    std::ranges::fill(codes, 0);
    return {std::numeric_limits<float>::quiet_NaN(), 0};
  }
  const TokenScale scale =
      static_scale_.value_or(asymmetric_ ? layout::asymmetric_scale(code_, low, high)
                                         : layout::symmetric_scale(code_, low, high));
  encode(values, code_, 1 / scale.scale, scale.zero_point, codes);
  return scale;
}

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context) {
  const ParallelFor this_thread;
  run_parallel(x.rows * x.columns < kLeastParallelInputs ? this_thread : context.parallel_for,
               x.rows, [&](std::int64_t begin, std::int64_t end) {
                 TokenReader reader(x, weight, context.memory);
                 for (std::int64_t row = begin; row < end; ++row) {
                   const Token token = reader.read(row);
                   std::ranges::copy(token.codes, out.codes + row * token.codes.size());
                   const std::int64_t groups = std::ssize(token.scales);
                   for (std::int64_t group = 0; group < groups; ++group) {
                     out.scales[scale_index(row, group, groups, out.scale_pitch)] =
                         token.scales[group];
                   }
                   if (out.zero_points != nullptr) out.zero_points[row] = token.zero_point;
                 }
               });
}

}  // namespace needlefish::cpu
