#include "cpu/packed_layout.h"

#include <bit>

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

std::int64_t position_bytes(const Scheme& scheme, int bits) {
  const std::int64_t dense = kPanelChannels * bits / 8;
  if (scheme.sparsity != Sparsity::kWeights) return dense;
  return dense / 2 + kBundleMetadataBytes / kBundlePositions;
}

// Of one panel.
std::int64_t code_bytes(const PackedLayout& layout, int bits) {
  const Scheme& scheme = layout.info.scheme;
  std::int64_t positions = layout.slots * layout.slot_size;
  if (is_narrow(bits)) {
    const std::int64_t cycle =
        scheme.sparsity == Sparsity::kWeights ? kCycleBundles * kBundlePositions : kCycleCodes;
    positions = divide_up(positions, cycle) * cycle;
  }
  return positions * position_bytes(scheme, bits);
}

// Only its size tells which version a loaded program's weight has, even after an expert's is
// rounded up. So a weight that would save less than that rounding keeps the nibbles of version 1.
int stored_bits(const PackedLayout& layout) {
  constexpr std::int64_t kLeastSaving = 256;
  const int bits = code_bits(layout.info.scheme.weight);
  if (bits >= 8) return 8 * code_size(layout.info);
  if (bits >= 4) return bits;
  const bool saves = code_bytes(layout, 4) - code_bytes(layout, bits) >= kLeastSaving;
  return layout.version >= 2 && saves ? bits : 4;
}

// Of one panel.
std::int64_t scale_bytes(const WeightInfo& info) {
  if (has_superblocks(info.scheme))
    return info.k / kSuperblockColumns * superblock_bytes(info.scheme);
  return info.groups * kPanelChannels * size_of(info.scale_type);
}

std::int64_t zero_point_bytes(const WeightInfo& info) {
  if (info.scheme.zero_points == ZeroPoints::kNone) return 0;
  if (has_float_zero_points(info.scheme)) return scale_bytes(info);
  return info.groups * small_integer_row_bytes(code_bits(info.scheme.weight));
}

}  // namespace

Sections::Sections(const PackedLayout& layout) {
  const WeightInfo& info = layout.info;
  positions = layout.slots * layout.slot_size;
  panels = divide_up(info.n, kPanelChannels);
  code_bits = stored_bits(layout);
  position_size = position_bytes(info.scheme, code_bits);
  scales = code_bytes(layout, code_bits);
  zero_points = scales + scale_bytes(info);
  const std::int64_t used = zero_points + zero_point_bytes(info);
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

PanelSlots::PanelSlots(const PackedView& packed, const Sections& sections,
                       const ColumnTables& tables, std::int64_t slot_size)
    : panel_size_(sections.panel_size), slot_bytes_(slot_size * sections.position_size) {
  const WeightInfo& info = packed.layout.info;
  const Scheme& scheme = info.scheme;
  const std::byte* const bytes = packed.bytes.data();
  const bool has_minimums = scheme.zero_points == ZeroPoints::kMinimum;
  const unsigned groups = has_superblocks(scheme) ? superblock_groups(scheme) : 1;
  first_ = {
      .codes = bytes,
      .scales = bytes + sections.scales,
      .zero_points = bytes + sections.zero_points,
      .slot_group = tables.slot_group.data(),
      .slot_size = slot_size,
      .scale_type = info.scale_type,
      .zero_point_kind = scheme.zero_points,
      .zero_code = static_cast<float>(has_minimums ? 0 : zero_code(scheme.weight)),
      .code_bits = sections.code_bits,
      .multiplier_bits = scheme.multiplier_bits,
      .superblock_shift = std::countr_zero(groups),
      .values = traits_of(scheme.weight).values.data(),
  };
}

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
