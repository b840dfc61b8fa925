#include "formats/marlin.h"

#include <array>

#include "core/parallel.h"

namespace needlefish::formats {
namespace {

constexpr int kTileBytes = kTileFields / 2;

// Calls visit(byte, low, high), where `low` and `high` index that byte's two fields in [N, K].
template <typename Visit>
void for_each_byte(const TileLayout& layout, const ParallelFor& parallel_for, const Visit& visit) {
  std::array<std::int64_t, kTileFields> offsets{};
  for (int channel = 0; channel < kTileChannels; ++channel) {
    for (int input = 0; input < kTileInputs; ++input) {
      offsets[tile_field(layout.order, 4, channel, input)] = channel * layout.k + input;
    }
  }
  const std::int64_t columns = layout.n / kTileChannels;
  // Down each column of tiles, so that a line of the fields is used up while it is in the cache.
  run_parallel(parallel_for, columns, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t column = begin; column < end; ++column) {
      for (std::int64_t row = 0; row < layout.k / kTileInputs; ++row) {
        const std::int64_t first_byte = (row * columns + column) * kTileBytes;
        const std::int64_t corner = column * kTileChannels * layout.k + row * kTileInputs;
        for (int byte = 0; byte < kTileBytes; ++byte) {
          visit(first_byte + byte, corner + offsets[2 * byte], corner + offsets[2 * byte + 1]);
        }
      }
    }
  });
}

}  // namespace

StoredShape tiled_shape(const TileLayout& layout) {
  return {layout.k / kTileInputs, layout.n / kTileChannels * kTileBytes / 4, 4};
}

void unpack_tiles(const TileLayout& layout, std::span<const std::byte> words,
                  std::span<std::uint8_t> fields, const ParallelFor& parallel_for) {
  for_each_byte(layout, parallel_for, [=](std::int64_t byte, std::int64_t low, std::int64_t high) {
    const auto pair = std::to_integer<std::uint8_t>(words[byte]);
    fields[low] = pair & 0xF;
    fields[high] = pair >> 4;
  });
}

void pack_tiles(const TileLayout& layout, std::span<const std::uint8_t> fields,
                std::span<std::byte> words, const ParallelFor& parallel_for) {
  for_each_byte(layout, parallel_for, [=](std::int64_t byte, std::int64_t low, std::int64_t high) {
    words[byte] = static_cast<std::byte>(fields[low] | fields[high] << 4);
  });
}

}  // namespace needlefish::formats
