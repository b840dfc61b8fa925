// Moves 4-bit codes into and out of Marlin's tiles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "layout/marlin.h"
#include "needlefish/context.h"
#include "needlefish/formats.h"

namespace needlefish::formats {

using namespace layout::marlin;

// 4-bit codes in int32 [K / 16, 2 N]. Each row holds the tiles of 16 inputs, one after another.
struct TileLayout {
  std::int64_t n = 0;  // A multiple of kTileChannels.
  std::int64_t k = 0;  // A multiple of kTileInputs.
  TileOrder order = TileOrder::kQqqGrouped;
};

StoredShape tiled_shape(const TileLayout& layout);

// `fields` is [N, K], one byte each. `words` has tiled_shape(layout), and any alignment.
void unpack_tiles(const TileLayout& layout, std::span<const std::byte> words,
                  std::span<std::uint8_t> fields, const ParallelFor& parallel_for);
void pack_tiles(const TileLayout& layout, std::span<const std::uint8_t> fields,
                std::span<std::byte> words, const ParallelFor& parallel_for);

}  // namespace needlefish::formats
