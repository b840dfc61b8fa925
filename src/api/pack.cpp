#include "api/pack.h"

#include <memory>

#include "api/backend.h"
#include "api/checks.h"
#include "core/checks.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

void check_room(const QuantizedView& weight, const PackedLayout& layout,
                std::span<std::byte> packed) {
  const PackedLayout planned = plan_layout(weight.info, weight.group_index, layout.family);
  check_layout("pack", layout);
  const bool has_room =
      layout.info == weight.info &&
      (!weight.info.has_group_index ||
       count_slots(weight.info, weight.group_index, layout.slot_size) <= layout.slots);
  require(has_room, "pack: the layout must be the one planned for this weight, ", planned, ", got ",
          layout);
  check_packed("pack", {layout, packed});
}

}  // namespace

PackedLayout plan_layout(const WeightInfo& info, std::span<const std::int32_t> group_index,
                         DeviceFamily family) {
  check_info("pack", info);
  check_family("pack", info.scheme, family);
  check_supported("pack", info, family);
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
  check_room(weight, layout, packed);
  check_weight("pack", weight, parallel_for);
  backend_of(layout.family).pack(weight, layout, packed, parallel_for);
}

void pack(const QuantizedView& without_codes, const CodeReader& read_codes,
          const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  check_room(without_codes, layout, packed);
  check_all_but_codes("pack", without_codes, parallel_for);
  const Backend& backend = backend_of(layout.family);
  if (backend.pack_as_read != nullptr) {
    return backend.pack_as_read(without_codes, read_codes, layout, packed, parallel_for);
  }
  const std::int64_t k = layout.info.k;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): A vector would touch every page on this one thread.
  const auto memory = std::make_unique_for_overwrite<std::uint8_t[]>(layout.info.n * k);
  const std::span codes(memory.get(), layout.info.n * k);
  run_parallel(parallel_for, layout.info.n, [&](std::int64_t begin, std::int64_t end) {
    read_codes(begin, codes.subspan(begin * k, (end - begin) * k));
  });
  QuantizedView weight = without_codes;
  weight.codes = codes;
  backend.pack(weight, layout, packed, parallel_for);
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  check_packed("unpack", packed);
  check_buffers("unpack", packed.layout.info, weight);
  backend_of(packed.layout.family).unpack(packed, weight, parallel_for);
}

}  // namespace needlefish
