// Packing and unpacking convert between a portable weight and the GPU's records, on the host.
#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "core/errors.h"
#include "core/parallel.h"
#include "cuda/backend.h"
#include "cuda/pack/rows.h"

namespace needlefish::cuda {
namespace {

using layout::kStripChannels;

// The stored tables are used as indices, so they are checked in case the bytes are damaged.
std::vector<std::int32_t> read_indices(const std::byte* source, std::int64_t count,
                                       std::int32_t lowest, std::int64_t end) {
  std::vector<std::int32_t> indices(count);
  std::memcpy(indices.data(), source, indices.size() * sizeof(std::int32_t));
  for (const std::int32_t index : indices) {
    require(index >= lowest && index < end,
            "unpack: the packed bytes are damaged: an index must be below ", end, ", got ", index);
  }
  return indices;
}

ColumnPlan stored_plan(const PackedView& packed, const Sections& sections) {
  const PackedLayout& layout = packed.layout;
  if (!layout.gathers) return plan_columns(layout, {});
  const std::byte* const bytes = packed.bytes.data();
  return {
      .slot_size = layout.slot_size,
      .slot_group = read_indices(bytes + sections.slot_groups, layout.slots, 0, layout.info.groups),
      .source_column = read_indices(bytes + sections.source_columns, sections.positions, kNoColumn,
                                    layout.info.k)};
}

// `codes` are the strip's rows. The result is the strip's own traits.
layout::u32 pack_strip(const QuantizedView& weight, std::span<const std::uint8_t> codes,
                       const Geometry& geometry, std::int64_t strip, std::byte* packed) {
  const Sections& sections = geometry.sections;
  std::fill_n(packed + sections.record_offset(strip, 0), sections.record_offset(1, 0),
              std::byte{0});
  layout::u32 traits = ~0U;
  for (std::int64_t row = strip * kStripChannels; row < (strip + 1) * kStripChannels; ++row) {
    const std::size_t first = Geometry::channel_of(row) * weight.info.k;
    const auto from_row = codes.subspan(std::min(first, codes.size()));
    // Rows beyond N are packed too, since the tensor cores need valid sparsity metadata.
    if (row % 2 == 0) pack_codes(weight, from_row, geometry, row, packed);
    if (row < weight.info.n) {
      traits &= pack_scales(weight, from_row.first(weight.info.k), geometry, row, packed);
    }
  }
  return traits;
}

void pack_traits(std::vector<layout::u32> traits, const Sections& sections, std::byte* packed) {
  const layout::u32 common = std::reduce(traits.begin(), traits.end(), ~0U, std::bit_and());
  for (layout::u32& own : traits) own &= common | layout::kFoldsClosely;
  std::ranges::copy(std::as_bytes(std::span(traits)), packed + sections.strip_traits);
}

}  // namespace

std::size_t packed_bytes(const PackedLayout& layout) { return Sections(layout).end; }

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  pack_as_read(weight, nullptr, layout, packed, parallel_for);
}

// Without a reader, the codes are the weight's own.
void pack_as_read(const QuantizedView& weight, const CodeReader& read_codes,
                  const PackedLayout& layout, std::span<std::byte> packed,
                  const ParallelFor& parallel_for) {
  const Geometry geometry{weight.info, Sections(layout), plan_columns(layout, weight.group_index)};
  const Sections& sections = geometry.sections;
  std::ranges::fill(packed.subspan(sections.channel_scales), std::byte{0});
  if (weight.info.scheme.static_activations) {
    const layout::TokenScale scale{
        weight.input_scale[0], weight.input_zero_point.empty() ? 0 : weight.input_zero_point[0]};
    std::memcpy(packed.data() + sections.static_scale, &scale, sizeof scale);
  }
  if (layout.gathers) {
    std::ranges::copy(std::as_bytes(std::span(geometry.plan.source_column)),
                      packed.data() + sections.source_columns);
    std::ranges::copy(std::as_bytes(std::span(geometry.plan.slot_group)),
                      packed.data() + sections.slot_groups);
  }
  std::vector<layout::u32> traits(sections.strips);
  run_parallel(parallel_for, sections.strips, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> buffer;
    for (std::int64_t strip = begin; strip < end; ++strip) {
      const std::int64_t first = strip * kStripChannels * weight.info.k;
      const std::int64_t count =
          std::min(kStripChannels * weight.info.k, weight.info.n * weight.info.k - first);
      if (read_codes) {
        buffer.resize(count);
        read_codes(strip * kStripChannels, buffer);
      }
      const auto codes = read_codes ? buffer : weight.codes.subspan(first, count);
      traits[strip] = pack_strip(weight, codes, geometry, strip, packed.data());
    }
  });
  if (sections.has_traits()) pack_traits(std::move(traits), sections, packed.data());
}

double folding_share(const PackedView& packed) {
  const Sections sections(packed.layout);
  std::int64_t folding = 0;
  for (std::int64_t strip = 0; strip < sections.strips && sections.has_traits(); ++strip) {
    layout::u32 traits = 0;
    std::memcpy(&traits, &packed.bytes[sections.strip_traits + strip * sizeof traits],
                sizeof traits);
    if ((traits & layout::kFoldsClosely) != 0) ++folding;
  }
  return static_cast<double>(folding) / static_cast<double>(sections.strips);
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  const Sections sections(packed.layout);
  const Geometry geometry{packed.layout.info, sections, stored_plan(packed, sections)};
  if (geometry.info.scheme.static_activations) {
    layout::TokenScale scale{};
    std::memcpy(&scale, packed.bytes.data() + sections.static_scale, sizeof scale);
    weight.input_scale[0] = scale.scale;
    std::ranges::fill(weight.input_zero_point, scale.zero_point);
  }
  if (geometry.info.has_group_index) {
    for (std::int64_t position = 0; position < sections.positions; ++position) {
      const std::int32_t column = geometry.plan.source_column[position];
      if (column == kNoColumn) continue;
      weight.group_index[column] = geometry.plan.slot_group[position / geometry.plan.slot_size];
    }
  }
  run_parallel(parallel_for, sections.strips, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin * kStripChannels;
         row < std::min(end * kStripChannels, geometry.info.n); ++row) {
      unpack_scales(packed.bytes.data(), geometry, row, weight);
      if (row % 2 == 1 || row + 1 == geometry.info.n) {
        unpack_codes(packed.bytes.data(), geometry, row - row % 2, weight);
      }
    }
  });
}

}  // namespace needlefish::cuda
