// The orders in which the Marlin family of kernels wants its codes and scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "needlefish/context.h"
#include "needlefish/formats.h"

namespace needlefish::formats {

inline constexpr int kTileInputs = 16;
inline constexpr int kTileChannels = 64;

enum class TileOrder : std::uint8_t { kQqqGrouped, kQqqChannel };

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

enum class ScaleOrder : std::uint8_t { kPlain, kMarlinGrouped, kMarlinChannel };

// Where a row of [G, N] scales keeps those of `channel`. Each order transposes a small matrix.
constexpr std::int64_t stored_column(ScaleOrder order, std::int64_t channel) {
  if (order == ScaleOrder::kMarlinGrouped) {  // 8 by 8 channels.
    return channel / 64 * 64 + channel % 8 * 8 + channel % 64 / 8;
  }
  if (order == ScaleOrder::kMarlinChannel) {  // 4 by 4 pairs of channels.
    return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
  }
  return channel;
}

}  // namespace needlefish::formats
