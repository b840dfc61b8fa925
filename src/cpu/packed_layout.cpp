#include "cpu/packed_layout.h"

#include "core/column_plan.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "cpu/backend.h"
#include "cpu/panel.h"

namespace needlefish::cpu {
namespace {

constexpr std::int64_t kEntrySize = sizeof(std::int32_t);  // Or of a float.

std::span<const std::int32_t> table(const PackedView& packed, std::int64_t begin,
                                    std::int64_t end) {
  return {reinterpret_cast<const std::int32_t*>(packed.bytes.data() + begin),
          static_cast<std::size_t>((end - begin) / kEntrySize)};
}

bool all_within(std::span<const std::int32_t> entries, std::int32_t first, std::int64_t end) {
  const auto last = static_cast<std::int32_t>(end - 1);
  int outside = 0;  // With no early exit the loop vectorises.
  for (const std::int32_t entry : entries) {
    outside |= static_cast<int>(entry < first) | static_cast<int>(entry > last);
  }
  return outside == 0;
}

}  // namespace

Sections::Sections(const PackedLayout& layout) {
  const WeightInfo& info = layout.info;
  positions = layout.slots * layout.slot_size;
  panels = divide_up(info.n, kPanelChannels);
  dense_position_size =
      takes_nibbles(info.scheme.weight) ? kNibbleRowBytes : kPanelChannels * code_size(info);
  position_size = info.scheme.sparsity == Sparsity::kWeights
                      ? dense_position_size / 2 + kBundleMetadataBytes / kBundlePositions
                      : dense_position_size;
  zero_points_size = info.scheme.zero_points == ZeroPoints::kInteger
                         ? dense_position_size
                         : kPanelChannels * zero_point_size(info);
  scales = positions * position_size;
  zero_points = scales + info.groups * kPanelChannels * size_of(info.scale_type);
  const std::int64_t used = zero_points + info.groups * zero_points_size;
  panel_size = divide_up(used, kCacheLine) * kCacheLine;
  slot_group = panels * panel_size;
  source_column = slot_group + layout.slots * kEntrySize;
  channel_scales = source_column + (layout.gathers ? positions * kEntrySize : 0);
  const bool has_channel_scales = info.channel_scales != ChannelScales::kNone;
  input_scale = channel_scales + (has_channel_scales ? info.n * kEntrySize : 0);
  input_zero_point = input_scale + (info.scheme.static_activations ? kEntrySize : 0);
  least_weight = input_zero_point + (has_input_zero_point(info.scheme) ? kEntrySize : 0);
  code_sums = least_weight + (has_bfloat16_codes(info) ? kEntrySize : 0);
  const std::int64_t summed_runs = stores_code_sums(info) ? count_runs(layout) : 0;
  size = code_sums + panels * summed_runs * kPanelChannels * kEntrySize;
}

std::size_t packed_bytes(const PackedLayout& layout) { return Sections(layout).size; }

ColumnTables read_column_tables(std::string_view operation, const PackedView& packed) {
  const WeightInfo& info = packed.layout.info;
  const Sections sections(packed.layout);
  const ColumnTables tables{table(packed, sections.slot_group, sections.source_column),
                            table(packed, sections.source_column, sections.channel_scales)};
  require(all_within(tables.slot_group, 0, info.groups) &&
              all_within(tables.source_column, kNoColumn, info.k),
          operation, ": the packed bytes must be those that pack wrote for ", packed.layout,
          ", got ones whose columns or groups are out of range");
  return tables;
}

}  // namespace needlefish::cpu
