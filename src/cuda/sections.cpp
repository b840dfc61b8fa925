#include "cuda/sections.h"

#include "core/column_plan.h"
#include "core/errors.h"
#include "core/scales.h"

namespace needlefish::cuda {
namespace {

static_assert(kSmallestSlot == layout::kStepInputs && kLargestSlot == layout::kRecordInputs);

layout::RecordFormat format_of(const PackedLayout& packed) {
  const WeightInfo& info = packed.info;
  require(info.scheme.weight == WeightElement::kInt4 &&
              info.scheme.zero_points != ZeroPoints::kFloat &&
              info.channel_scales == ChannelScales::kNone,
          "pack: a GPU takes 4-bit integers with one level of scales, got ", packed);
  // A channel's only scale is its channel scale.
  return {.scale = info.groups == 1 ? layout::Element::kNone
                                    : element_of(float_type_of(info.scale_type)),
          .slots = layout::kRecordInputs / packed.slot_size,
          .zero_points = info.scheme.zero_points != ZeroPoints::kNone};
}

}  // namespace

Sections::Sections(const PackedLayout& packed)
    : format(format_of(packed)),
      strips(layout::ceil_div<std::int64_t>(packed.info.n, layout::kStripChannels)),
      strip_records(layout::ceil_div<std::int64_t>(packed.slots, format.slots)),
      positions(packed.gathers ? packed.slots * packed.slot_size : packed.info.k),
      channel_scales(record_offset(strips, 0)),
      source_columns(channel_scales + strips * layout::kStripChannels * sizeof(float)),
      slot_groups(source_columns + (packed.gathers ? positions * sizeof(std::int32_t) : 0)),
      end(slot_groups + (packed.gathers ? packed.slots * sizeof(std::int32_t) : 0)) {}

layout::Element element_of(FloatType type) {
  if (type == FloatType::kFloat32) return layout::Element::kFloat32;
  return type == FloatType::kFloat16 ? layout::Element::kFloat16 : layout::Element::kBFloat16;
}

}  // namespace needlefish::cuda
