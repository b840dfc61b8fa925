#include "cuda/sections.h"

#include <array>

#include "core/column_plan.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;

static_assert(kSmallestSlot == layout::kStepInputs && kLargestSlot == layout::kRecordInputs);

// Narrower integers are widened to 4 bits.
Code code_of(WeightElement element) {
  if (element == WeightElement::kFp4) return Code::kFp4;
  if (element == WeightElement::kFp8) return Code::kFp8;
  return element == WeightElement::kInt8 ? Code::kInt8 : Code::kInt4;
}

layout::RecordFormat format_of(const PackedLayout& packed) {
  const WeightInfo& info = packed.info;
  layout::RecordFormat format{.code = code_of(info.scheme.weight),
                              .scale = element_of(info.scale_type),
                              .slots = layout::kRecordInputs / packed.slot_size};
  if (info.scheme.zero_points == ZeroPoints::kFloat) {
    format.zero_point = format.scale;
    return format;
  }
  if (info.scheme.zero_points == ZeroPoints::kInteger) format.zero_point = Element::kUInt8;
  if (info.groups == 1) format.scale = Element::kNone;  // It is the channel scale.
  return format;
}

}  // namespace

Sections::Sections(const PackedLayout& packed)
    : format(format_of(packed)),
      strips(layout::ceil_div<std::int64_t>(packed.info.n, layout::kStripChannels)),
      strip_records(layout::ceil_div<std::int64_t>(packed.slots, format.slots)),
      positions(packed.gathers ? packed.slots * packed.slot_size : packed.info.k),
      channel_scales(record_offset(strips, 0)),
      factors(channel_scales + strips * layout::kStripChannels * sizeof(float)),
      source_columns(factors + (packed.info.channel_scales == ChannelScales::kNone
                                    ? 0
                                    : strips * layout::kStripChannels * 2 * sizeof(float))),
      slot_groups(source_columns + (packed.gathers ? positions * sizeof(std::int32_t) : 0)),
      end(slot_groups + (packed.gathers ? packed.slots * sizeof(std::int32_t) : 0)) {}

Element element_of(ScaleType type) {
  constexpr std::array kElements{Element::kFloat32, Element::kFloat16, Element::kBFloat16,
                                 Element::kFloat8E4M3, Element::kFloat8E8M0};
  return kElements.at(static_cast<std::size_t>(type));
}

}  // namespace needlefish::cuda
