#include "cpu/epilogue.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/errors.h"
#include "core/float_bits.h"
#include "cpu/row_kernels.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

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
  if (!output_scale) return store_floats(call.y, call.x.type, first, values);
  int nans = 0;  // With no early exit the loop vectorises.
  for (const float value : values) nans |= static_cast<int>(std::isnan(value));
  require(nans == 0, "linear: an int8 y cannot hold NaN, got one in row ", row);
  encode(values, layout::TokenCode::kInt8, 1 / output_scale->scale, output_scale->zero_point,
         {static_cast<std::uint8_t*>(call.y) + first, values.size()});
}

}  // namespace

OutputRows output_rows(const Gemm& call, std::int64_t panel, std::int64_t first_row) {
  const Epilogue& epilogue = call.options.epilogue;
  const auto bytes = [&](std::int64_t channels) {
    return output_columns(channels, epilogue.activation) *
           (epilogue.output_scale ? 1 : size_of(call.x.type));
  };
  const std::int64_t n = call.weight.layout.info.n;
  const Range channels = part_of({0, n}, kPanelChannels, panel);
  return {static_cast<std::byte*>(call.y) + bytes(first_row * n + channels.first), bytes(n),
          bytes(channels.count)};
}

void finish_block(const Gemm& call, const Sections& sections, std::int64_t panel,
                  std::int64_t first_row, std::span<RowSums> sums, const float* token_scales) {
  const Range channels = part_of({0, call.weight.layout.info.n}, kPanelChannels, panel);
  const Epilogue& epilogue = call.options.epilogue;
  std::array<float, kPanelChannels> bias{};
  if (epilogue.bias != nullptr) {
    load_floats(epilogue.bias, call.x.type, channels.first, 1,
                std::span(bias).first(channels.count));
  }
  for (RowSums& row : sums) {
    apply_channel_scales(call.weight, sections, channels.first,
                         std::span(row.values).first(channels.count));
  }
  const RowKernels& kernels = row_kernels();
  auto* const values = reinterpret_cast<float*>(sums.data());
  const std::int64_t rows = std::ssize(sums);
  const OutputRows y = output_rows(call, panel, first_row);
  // Only a whole panel of float32, with no gating, fills a row of sums.
  if (y.row_bytes == sizeof(RowSums) && epilogue.activation == Activation::kNone &&
      epilogue.residual == nullptr) {
    return kernels.scale(values, rows, token_scales, bias.data(), y);
  }
  kernels.scale(values, rows, token_scales, bias.data(),
                {reinterpret_cast<std::byte*>(values), sizeof(RowSums), sizeof(RowSums)});
  kernels.activate(values, rows, epilogue.activation);
  const std::int64_t columns = output_columns(channels.count, epilogue.activation);
  for (std::int64_t row = 0; row < rows; ++row) {
    store(call, first_row + row, channels.first, std::span(sums[row].values).first(columns));
  }
}

}  // namespace needlefish::cpu
