#include "cpu/epilogue.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numbers>

#include "core/errors.h"
#include "core/float_bits.h"
#include "cpu/exponential.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

// NaN passes through each of these.

float relu(float value) { return value < 0 ? 0 : value; }

float squared_relu(float value) { return value < 0 ? 0 : value * value; }

float times_sigmoid(float value, float argument) { return value / (1 + exponential(-argument)); }

float silu(float value) { return times_sigmoid(value, value); }

float gelu(float value) { return 0.5F * value * std::erfc(-value / std::numbers::sqrt2_v<float>); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel where u is negative.
float gelu_tanh(float value) {
  constexpr float kFactor = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return times_sigmoid(value, kFactor * value * (1 + 0.044715F * value * value));
}

float clamped_swiglu(float gate, float up) {
  constexpr float kLimit = 7;
  constexpr float kSlope = 1.702F;
  gate = std::min(gate, kLimit);
  return times_sigmoid(gate, kSlope * gate) * (std::clamp(up, -kLimit, kLimit) + 1);
}

float limited_swiglu(float gate, float up) {
  constexpr float kLimit = 10;
  return silu(std::min(gate, kLimit)) * std::clamp(up, -kLimit, kLimit);
}

template <float (*kFunction)(float)>
float gated(float gate, float up) {
  return kFunction(gate) * up;
}

template <float (*kFunction)(float)>
std::span<float> on_each(std::span<float> values) {
  for (float& value : values) value = kFunction(value);
  return values;
}

template <float (*kFunction)(float, float)>
std::span<float> on_pairs(std::span<float> values) {
  const std::span results = values.first(values.size() / 2);
  std::array<float, kPanelChannels / 2> apart{};  // In place, the loop would not vectorise.
  for (std::size_t i = 0; i < results.size(); ++i) {
    apart[i] = kFunction(values[2 * i], values[2 * i + 1]);
  }
  std::copy_n(apart.begin(), results.size(), results.begin());
  return results;
}

// Applies the activation in place. Returns the results, which fill half of `values` if it is gated.
std::span<float> activate(std::span<float> values, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return on_each<relu>(values);
    case Activation::kSilu:
      return on_each<silu>(values);
    case Activation::kGelu:
      return on_each<gelu>(values);
    case Activation::kRelu2:
      return on_each<squared_relu>(values);
    case Activation::kSwiglu:
      return on_pairs<gated<silu>>(values);
    case Activation::kGeglu:
      return on_pairs<gated<gelu>>(values);
    case Activation::kGegluTanh:
      return on_pairs<gated<gelu_tanh>>(values);
    case Activation::kSwigluClamped:
      return on_pairs<clamped_swiglu>(values);
    case Activation::kSwigluLimit10:
      return on_pairs<limited_swiglu>(values);
  }
  return values;
}

void apply_channel_scales(const PackedView& weight, const Sections& sections,
                          std::int64_t first_channel, std::span<float> sums) {
  const ChannelScales use = weight.layout.info.channel_scales;
  if (use == ChannelScales::kNone) return;
  const float* const scales =
      reinterpret_cast<const float*>(&weight.bytes[sections.channel_scales]) + first_channel;
  if (use == ChannelScales::kDivide) {
    std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::divides());
  } else {
    std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::multiplies());
  }
}

void add_residual(const void* residual, FloatType type, std::int64_t first,
                  std::span<float> values) {
  std::array<float, kPanelChannels> terms{};
  load_floats(residual, type, first, 1, std::span(terms).first(values.size()));
  std::transform(values.begin(), values.end(), terms.begin(), values.begin(), std::plus());
}

void store(const Gemm& call, std::int64_t row, std::int64_t first_channel,
           std::span<float> values) {
  const auto& [bias, activation, output_scale, residual] = call.options.epilogue;
  const std::int64_t first =
      output_columns(row * call.weight.layout.info.n + first_channel, activation);
  if (residual != nullptr) add_residual(residual, call.x.type, first, values);
  if (!output_scale && call.x.type == FloatType::kFloat32 && values.size() == kPanelChannels) {
    // With a constant size, this is a few moves and no call.
    std::memcpy(static_cast<float*>(call.y) + first, values.data(), sizeof(RowSums));
    return;
  }
  if (!output_scale) return store_floats(call.y, call.x.type, first, values);
  int nans = 0;  // With no early exit the loop vectorises.
  for (const float value : values) nans |= static_cast<int>(std::isnan(value));
  require(nans == 0, "linear: an int8 y cannot hold NaN, got one in row ", row);
  encode(values, layout::TokenCode::kInt8, 1 / output_scale->scale, output_scale->zero_point,
         {static_cast<std::uint8_t*>(call.y) + first, values.size()});
}

}  // namespace

void finish_block(const Gemm& call, const Sections& sections, std::int64_t panel,
                  std::int64_t first_row, std::span<RowSums> sums, const float* token_scales) {
  const Range channels = part_of({0, call.weight.layout.info.n}, kPanelChannels, panel);
  const Epilogue& epilogue = call.options.epilogue;
  std::array<float, kPanelChannels> bias{};
  if (epilogue.bias != nullptr) {
    load_floats(epilogue.bias, call.x.type, channels.first, 1,
                std::span(bias).first(channels.count));
  }
  for (std::int64_t row = 0; row < std::ssize(sums); ++row) {
    const std::span values = std::span(sums[row].values).first(channels.count);
    apply_channel_scales(call.weight, sections, channels.first, values);
    const float token_scale = token_scales[row];
    // A whole panel takes fewer instructions than a part of one.
    auto& whole = sums[row].values;
    for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = whole[i] * token_scale + bias[i];
    store(call, first_row + row, channels.first, activate(values, epilogue.activation));
  }
}

}  // namespace needlefish::cpu
