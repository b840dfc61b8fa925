// The orders in which the Marlin family of kernels wants its codes and scales.
#pragma once

#include "layout/base.h"

namespace needlefish::layout::marlin {

inline constexpr int kTileInputs = 16;
inline constexpr int kTileChannels = 64;
inline constexpr int kTileFields = kTileInputs * kTileChannels;

// A kSparse tile holds the kept codes of twice as many inputs. QQQ's codes have 4 bits.
enum class TileOrder : u8 { kDense, kSparse, kQqqGrouped, kQqqChannel };

// A word has its even elements, and then its odd ones. `bits` is 4 or 8.
constexpr int interleaved_field(int bits, int element) {
  const int word_fields = 32 / bits;
  return element / word_fields * word_fields + element % 2 * word_fields / 2 +
         element % word_fields / 2;
}

// Which of a tile's fields holds a code. Each lane of a warp has 32 fields in a row: four of its
// mma fragments, of eight elements each, interleaved as its kernel's decoder takes them.
constexpr int tile_field(TileOrder order, int bits, int channel, int input) {
  const auto field = [bits](int lane, int fragment, int element) {
    return 32 * lane + 8 * fragment + interleaved_field(bits, element);
  };
  // A lane has four inputs of a channel: two pairs for 16-bit x, and one run for 8-bit x.
  const bool is_qqq = order == TileOrder::kQqqGrouped || order == TileOrder::kQqqChannel;
  const int input_lane = is_qqq ? input / 4 : input % 8 / 2;
  const int input_element = is_qqq ? input % 4 : input / 8 * 2 + input % 2;
  if (order == TileOrder::kSparse) {
    return field(channel / 8 * 4 + input_lane, channel % 4, channel % 8 / 4 * 4 + input_element);
  }
  const int lane = channel % 8 * 4 + input_lane;
  const int half = channel % 16 / 8;
  if (order == TileOrder::kQqqChannel) {  // The first channel has the high nibble of each byte.
    return 32 * lane + channel / 16 * 8 + input_element * 2 + 1 - half;
  }
  return field(lane, channel / 16, half * 4 + input_element);
}

inline constexpr int kMetaTileQuads = 8;

// The 2:4 metadata has tiles too, of kMetaTileQuads by kTileChannels. Which nibble holds a quad's.
constexpr int meta_tile_nibble(int channel, int quad) {
  const int column =
      channel / 2 % 2 * 64 + channel / 8 * 8 + channel % 2 * 4 + quad / 4 * 2 + channel / 4 % 2;
  return column * 4 + quad % 4;
}

enum class ScaleOrder : u8 { kPlain, kMarlinGrouped, kMarlinChannel, kSparseGrouped };

// Where a row of [G, N] scales keeps those of `channel`. Each order transposes a small matrix.
template <class Index>
constexpr Index stored_column(ScaleOrder order, Index channel) {
  if (order == ScaleOrder::kMarlinGrouped) {  // 8 by 8 channels.
    return channel / 64 * 64 + channel % 8 * 8 + channel % 64 / 8;
  }
  if (order == ScaleOrder::kMarlinChannel) {  // 4 by 4 pairs of channels.
    return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
  }
  if (order == ScaleOrder::kSparseGrouped) {  // 2 by 4 channels.
    return channel / 8 * 8 + channel % 4 * 2 + channel % 8 / 4;
  }
  return channel;
}

}  // namespace needlefish::layout::marlin
