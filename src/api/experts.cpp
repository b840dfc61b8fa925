#include "needlefish/experts.h"

#include <algorithm>

#include "api/checks.h"
#include "core/checks.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/integers.h"

namespace needlefish {

PackedLayout plan_layout(std::span<const QuantizedView> experts, DeviceFamily family) {
  check_expert_count("pack", std::ssize(experts));
  PackedLayout layout = plan_layout(experts[0].info, experts[0].group_index, family);
  for (std::size_t index = 1; index < experts.size(); ++index) {
    const PackedLayout own = plan_layout(experts[index].info, experts[index].group_index, family);
    require(own.info == layout.info,
            "pack: experts must agree on scheme, shape, type of scales and which optional arrays "
            "they have, got ",
            layout, " for expert 0 and ", own, " for expert ", index);
    layout.slot_size = std::min(layout.slot_size, own.slot_size);
  }
  if (layout.info.has_group_index) {
    for (const QuantizedView& expert : experts) {
      layout.slots =
          std::max(layout.slots, count_slots(layout.info, expert.group_index, layout.slot_size));
    }
  }
  check_layout("pack", layout);
  return layout;
}

std::size_t expert_stride(const PackedLayout& layout) {
  constexpr std::int64_t kAlignment = 256;  // A whole number of any device's cache lines.
  return divide_up(static_cast<std::int64_t>(packed_bytes(layout)), kAlignment) * kAlignment;
}

std::int64_t ExpertsView::size() const {
  return static_cast<std::int64_t>(bytes.size() / expert_stride(layout));
}

PackedView ExpertsView::operator[](std::int64_t expert) const {
  require(expert >= 0 && expert < size(), "experts: an index must be from 0 to ", size() - 1,
          ", got ", expert);
  return {layout, bytes.subspan(expert * expert_stride(layout), packed_bytes(layout))};
}

}  // namespace needlefish
