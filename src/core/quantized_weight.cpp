#include "needlefish/quantized_weight.h"

#include "core/checks.h"
#include "core/scales.h"
#include "core/token_code.h"

namespace needlefish {

QuantizedWeight::QuantizedWeight(const WeightInfo& weight_info) : info(weight_info) {
  validate(info);
  codes.resize(info.n * info.k * code_size(info));
  scales.resize(info.n * info.groups * size_of(info.scale_type));
  zero_points.resize(info.n * info.groups * zero_point_size(info));
  group_index.resize(info.has_group_index ? info.k : 0);
  channel_scales.resize(info.channel_scales == ChannelScales::kNone ? 0 : info.n);
  input_scale.resize(info.scheme.static_activations ? 1 : 0);
  input_zero_point.resize(has_input_zero_point(info.scheme) ? 1 : 0);
}

QuantizedView QuantizedWeight::view() const {
  return {info,        codes,          scales,      zero_points,
          group_index, channel_scales, input_scale, input_zero_point};
}

QuantizedBuffers QuantizedWeight::buffers() {
  return {codes, scales, zero_points, group_index, channel_scales, input_scale, input_zero_point};
}

void validate(const WeightInfo& info) { check_info("QuantizedWeight", info); }

void validate(const QuantizedView& weight, const ParallelFor& parallel_for) {
  check_weight("QuantizedWeight", weight, parallel_for);
}

}  // namespace needlefish
