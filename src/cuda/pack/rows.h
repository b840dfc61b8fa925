// These functions move rows of a portable weight to and from their places in the records.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/column_plan.h"
#include "cuda/pack/sections.h"

namespace needlefish::cuda {

// What packing and unpacking both need to find an element.
struct Geometry {
  WeightInfo info;
  Sections sections;
  ColumnPlan plan;

  [[nodiscard]] std::size_t record_offset(std::int64_t row, std::int64_t record) const {
    return sections.record_offset(row / layout::kStripChannels, record);
  }

  static int channel_of(std::int64_t row) { return static_cast<int>(row % layout::kStripChannels); }
};

// Packing takes the codes from `row_codes`, which start at its row, and never from the weight.

// Codes move for an even row and the next together, because the two share their words. Unpacking
// needs their zero points first.
void pack_codes(const QuantizedView& weight, std::span<const std::uint8_t> row_codes,
                const Geometry& geometry, std::int64_t even_row, std::byte* packed);
void unpack_codes(const std::byte* packed, const Geometry& geometry, std::int64_t even_row,
                  const QuantizedBuffers& weight);

// Packs a row's scales at both levels, its zero points, and what kernels need worked out from them.
// Returns the traits that the row allows its strip to have.
layout::u32 pack_scales(const QuantizedView& weight, std::span<const std::uint8_t> row_codes,
                        const Geometry& geometry, std::int64_t row, std::byte* packed);
void unpack_scales(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                   const QuantizedBuffers& weight);

// Those two hand a row with two levels of scales to these.
void pack_superblocks(const QuantizedView& weight, const Geometry& geometry, std::int64_t row,
                      std::byte* packed);
void unpack_superblocks(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                        const QuantizedBuffers& weight);

}  // namespace needlefish::cuda
