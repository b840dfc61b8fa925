#include "cuda/pack/sections.h"

#include <optional>
#include <utility>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/scales.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;
using layout::TokenParameters;

static_assert(kSmallestSlot == step_codes(Code::kInt4) && kLargestSlot == layout::kRecordInputs);

// The code that goes with 16-bit x.
Code code_for_16_bits(WeightElement element) {
  if (element == WeightElement::kFp4) return Code::kFp4;  // It needs no lookup.
  switch (traits_of(element).kind) {
    case ElementKind::kInteger:
      return code_bits(element) <= 4 ? Code::kInt4 : Code::kInt8;
    case ElementKind::kE4m3:
      return Code::kFp8;
    case ElementKind::kTable:
      return Code::kTable;
    case ElementKind::kFloat:
      break;
  }
  refuse("pack: a weight for cuda must be quantised, got floats");
}

// The code that goes with 8-bit x. There is none if the 8-bit tensor cores cannot hold the weights,
// or would be slower. A quantised x is then widened to fp16.
std::optional<Code> code_for_8_bits(const PackedLayout& packed) {
  const Scheme& scheme = packed.info.scheme;
  const bool is_narrow = is_integer(scheme.weight) && code_bits(scheme.weight) <= 4;
  const bool is_symmetric = scheme.zero_points == ZeroPoints::kNone;
  const bool scales_whole_records = packed.slot_size == layout::kRecordInputs;
  if (has_float_zero_points(scheme) || has_superblocks(scheme)) return std::nullopt;
  // Half of a sparse step, the least that a scale can cover, is 32 inputs.
  if (scheme.sparsity == Sparsity::kWeights && packed.slot_size < 32) return std::nullopt;
  if (scheme.activation == ActivationElement::kFp8 && scales_whole_records && is_symmetric) {
    if (scheme.weight == WeightElement::kFp8) return Code::kFp8Direct;
    if (is_narrow) return Code::kInt4ToFp8;
  }
  if (is_integer(scheme.activation) &&
      (packed.info.groups == 1 || !scheme.activation_zero_points)) {
    if (is_narrow) return Code::kInt4ToInt8;
    // Wider codes cannot be folded, and scaling the sums of small groups is slower than widening.
    if (!is_integer(scheme.weight) || !scales_whole_records) return std::nullopt;
    if (scheme.weight != WeightElement::kInt8) return Code::kInt8ToInt8;
    if (is_symmetric) return Code::kInt8Direct;
  }
  return std::nullopt;
}

layout::RecordFormat format_of(const PackedLayout& packed) {
  const WeightInfo& info = packed.info;
  layout::RecordFormat format{
      .code = code_for_8_bits(packed).value_or(code_for_16_bits(info.scheme.weight)),
      .scale = element_of(info.scale_type),
      .slots = layout::kRecordInputs / packed.slot_size,
      .is_sparse = info.scheme.sparsity == Sparsity::kWeights,
      .has_minimums = info.scheme.zero_points == ZeroPoints::kMinimum,
      .multiplier_bits = static_cast<layout::u8>(info.scheme.multiplier_bits)};
  // Before version 3 of the layout, codes of 2 or 3 bits took a whole nibble.
  const int bits = code_bits(info.scheme.weight);
  if (bits < bits_of(format.code) && (packed.version >= 3 || bits > 4)) format.squeezed_bits = bits;
  if (format.code == Code::kTable) format.table = static_cast<layout::u8>(info.scheme.weight);
  if (has_two_levels(format)) format.scale = Element::kFloat16;
  if (has_float_zero_points(info.scheme)) {
    format.zero_point = format.scale;
    return format;
  }
  if (info.scheme.zero_points == ZeroPoints::kInteger) format.zero_point = Element::kUInt8;
  if (info.groups == 1) format.scale = Element::kNone;  // The one scale is the channel's.
  return format;
}

TokenParameters token_parameters_of(const Scheme& scheme, Code code) {
  if (scheme.activation == ActivationElement::kFloat) return TokenParameters::kNone;
  if (scheme.activation_group_size != 0) return TokenParameters::kScaleForEachRecord;
  // Widening subtracts the zero points.
  return scheme.activation_zero_points && x_bytes(code) == 1 ? TokenParameters::kScaleAndZeroPoint
                                                             : TokenParameters::kScale;
}

}  // namespace

Sections::Sections(const PackedLayout& packed)
    : format(format_of(packed)),
      token_parameters(token_parameters_of(packed.info.scheme, format.code)),
      prunes_x(packed.info.scheme.sparsity == Sparsity::kActivations),
      strips(layout::ceil_div<std::int64_t>(packed.info.n, layout::kStripChannels)),
      strip_records(layout::ceil_div<std::int64_t>(packed.slots, format.slots)),
      positions(packed.gathers ? packed.slots * packed.slot_size : packed.info.k),
      end(record_offset(strips, 0)) {
  const auto append = [&](bool is_present, std::size_t bytes) {
    return std::exchange(end, end + (is_present ? bytes : 0));
  };
  const std::size_t channel_bytes = strips * layout::kStripChannels * sizeof(float);
  channel_scales = append(true, channel_bytes);
  channel_extras = append(can_fold(format) || has_weight_sums(), channel_bytes);
  static_scale = append(packed.info.scheme.static_activations, layout::kLoadBytes);
  factors = append(packed.info.channel_scales != ChannelScales::kNone, 2 * channel_bytes);
  source_columns = append(packed.gathers, positions * sizeof(std::int32_t));
  slot_groups = append(packed.gathers, packed.slots * sizeof(std::int32_t));
  // The padding makes the stride of experts differ from version 1's, as well as the size.
  strip_traits = append(packed.version >= 2 && has_strip_traits(format),
                        layout::round_up<std::size_t>(strips * sizeof(layout::u32), 256));
}

layout::Operands Sections::operands(FloatType type, bool fast_accum) const {
  const Element y = element_of(scale_type_of(type));
  Element x = traits_of(format.code).x;
  if (x == Element::kNone) x = token_parameters == TokenParameters::kNone ? y : Element::kFloat16;
  return {.x = x,
          .format = format,
          .token_parameters = token_parameters,
          .fast_accum = fast_accum && (x == Element::kFloat8E4M3 || can_fold(format)),
          .y = y,
          .x_is_pruned = prunes_x};
}

Element element_of(ScaleType type) {
  switch (type) {
    case ScaleType::kFloat32:
      return Element::kFloat32;
    case ScaleType::kFloat16:
      return Element::kFloat16;
    case ScaleType::kBFloat16:
      return Element::kBFloat16;
    case ScaleType::kFloat8E4M3:
      return Element::kFloat8E4M3;
    case ScaleType::kFloat8E8M0:
      return Element::kFloat8E8M0;
  }
  return Element::kNone;
}

}  // namespace needlefish::cuda
