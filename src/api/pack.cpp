#include "api/backend.h"
#include "api/checks.h"
#include "core/checks.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "needlefish/packed_weight.h"

namespace needlefish {

PackedLayout plan_layout(const WeightInfo& info, std::span<const std::int32_t> group_index,
                         DeviceFamily family) {
  check_info("pack", info);
  check_family("pack", info.scheme, family);
  check_group_index("pack", info, group_index);
  const SlotShape shape = plan_slots(info, group_index);
  return {.family = family,
          .version = backend_of(family).layout_version,
          .info = info,
          .slot_size = shape.slot_size,
          .slots = shape.slots,
          .gathers = shape.gathers};
}

std::size_t packed_bytes(const PackedLayout& layout) {
  check_layout("packed_bytes", layout);
  return backend_of(layout.family).packed_bytes(layout);
}

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  const PackedLayout planned = plan_layout(weight.info, weight.group_index, layout.family);
  check_layout("pack", layout);
  const bool has_room =
      layout.info == weight.info &&
      (!weight.info.has_group_index ||
       count_slots(weight.info, weight.group_index, layout.slot_size) <= layout.slots);
  require(has_room, "pack: the layout must be the one planned for this weight, ", planned, ", got ",
          layout);
  check_packed("pack", {layout, packed});
  check_weight("pack", weight, parallel_for);
  backend_of(layout.family).pack(weight, layout, packed, parallel_for);
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  check_packed("unpack", packed);
  check_buffers("unpack", packed.layout.info, weight);
  backend_of(packed.layout.family).unpack(packed, weight, parallel_for);
}

}  // namespace needlefish
