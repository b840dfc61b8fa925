// A panel is 32 output channels, packed so that a vector's lanes are channels at any vector width.
// Its columns are in the order of the column plan's positions. It holds, in turn:
//
//   codes        Of 8 bits: [positions][32] bytes, or [positions / 4][32][4] for integer products.
//                Narrower ones take a nibble each: [positions / 8][32] words of 32 bits. A word is
//                one channel at 8 positions: the low nibbles of its bytes are the first four, and
//                the high nibbles are the last four.
//                Floats: [positions][32], or [positions / 2][32][2] for bfloat16.
//   scales       [G][32] of the scale type.
//   zero points  With -fzp: like the scales. With -zp and codes of 8 bits: [G][32] bytes.
//                With narrower ones: [G][16] bytes; channel c is a low nibble, c + 16 the high one.
//
// A 2:4 weight's codes are in bundles of 16 positions: the 8 kept codes, laid out as 8 positions
// are above, but with nibbles in order from a word's lowest, and then the patterns of
// layout/sparsity.h. Those are [32] of 16 bits or, after single bytes, [2][32] bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "needlefish/quantized_weight.h"

namespace needlefish::cpu {

inline constexpr std::int64_t kCacheLine = 64;
inline constexpr std::int64_t kPanelChannels = 32;
inline constexpr std::int64_t kWordBytes = 4;
inline constexpr std::int64_t kWordPositions = 8;
inline constexpr std::int64_t kNibbleRowBytes = kPanelChannels / 2;  // A nibble for each channel.
inline constexpr std::int64_t kBundlePositions = 16;
inline constexpr std::int64_t kBundleMetadataBytes = 2 * kPanelChannels;

// Float kernels take this many positions at a time: whole slots, and few enough that their weights
// fit the first-level cache as floats.
inline constexpr std::int64_t kBlockPositions = 128;

// With one row of x, reading the weights is what takes the time, and a core reads memory up to
// twice as fast from several places at once. So kernels then take up to this many panels together.
inline constexpr std::int64_t kMostStreams = 8;
// Each is prefetched this far, into the second-level cache: the first has room for few requests.
inline constexpr std::int64_t kStreamAhead = 1024;

// A panel and those after it.
struct Panels {
  std::int64_t count;
  std::int64_t stride;  // In bytes.
};

// One panel over some of its slots.
struct PanelBlock {
  const std::byte* codes;          // From the block's first position.
  const std::byte* scales;         // Of the whole panel.
  const std::byte* zero_points;    // Likewise.
  const std::int32_t* slot_group;  // From the block's first slot.
  std::int64_t slots;
  std::int64_t slot_size;
  ScaleType scale_type;
  ZeroPoints zero_point_kind;
  float zero_code;  // The code of zero, when no zero point is stored.
};

}  // namespace needlefish::cpu
