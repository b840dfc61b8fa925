// A panel is 32 output channels, packed so that a vector's lanes are channels at any vector width.
// Its columns are in the order of the column plan's positions. It holds, in turn:
//
//   codes        Of up to 6 bits, or of 8 for integer products: rows of [32] words of 32 bits.
//                Byte b of a channel's words, row after row, is one stream of bits. From its
//                lowest, it has the codes of positions b, b + 4, b + 8 and so on. So one shift and
//                mask bring the codes of four positions, a quad, to the bytes of a word.
//                Other codes of 8 bits: [positions][32] bytes.
//                Floats: [positions][32], or [positions / 2][32][2] for bfloat16.
//   scales       [G][32] of the scale type. With -k, each superblock has [32] factors of float16,
//                and then its groups' multipliers, less the lowest one, as small integers.
//   zero points  With -fzp or -min: like the scales. With -zp: small integers.
//
// Small integers of over 4 bits are [G][32] bytes. The others are [G][16] bytes, in which channel c
// is a low nibble, and c + 16 the high one.
//
// A 2:4 weight's codes are in bundles of 16 positions: the 8 kept codes, laid out as 8 positions
// are above, but with nibbles in order from a word's lowest, and then the patterns of
// layout/sparsity.h. Those are [32] of 16 bits or, after single bytes, [2][32] bytes. Narrow codes
// fill whole words only in a cycle, so those of four bundles come first, and then their patterns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "needlefish/quantized_weight.h"

namespace needlefish::cpu {

inline constexpr std::int64_t kCacheLine = 64;
inline constexpr std::int64_t kPanelChannels = 32;
inline constexpr std::int64_t kWordBytes = 4;
inline constexpr std::int64_t kWordRowBytes = kPanelChannels * kWordBytes;
inline constexpr std::int64_t kQuadPositions = 4;
inline constexpr std::int64_t kWordPositions = 8;
inline constexpr std::uint32_t kEachByte = 0x01010101;  // Times a byte, it puts that in all four.
inline constexpr int kByteZero = 128;  // The zero point of a table's values, once they are bytes.
inline constexpr std::int64_t kNibbleRowBytes = kPanelChannels / 2;  // A nibble for each channel.
inline constexpr std::int64_t kBundlePositions = 16;
inline constexpr std::int64_t kBundleMetadataBytes = 2 * kPanelChannels;
inline constexpr std::int64_t kFactorRowBytes = 2 * kPanelChannels;

// Narrow codes, of 2, 3, 5 or 6 bits, do not fill the nibble or byte that a dot product takes.
constexpr bool is_narrow(int bits) { return bits < 8 && bits != 4; }
// So many codes, a cycle, fill a row of words for each of their bits. Narrow ones are padded to it.
inline constexpr std::int64_t kCycleCodes = 32;
inline constexpr std::int64_t kCycleBundles = 2 * kCycleCodes / kBundlePositions;

// Float kernels take this many positions at a time: whole slots, and few enough that their weights
// fit the first-level cache as floats.
inline constexpr std::int64_t kBlockPositions = 128;

// With one row of x, reading the weights is what takes the time, and a core reads memory up to
// twice as fast from several places at once. So kernels then take up to this many panels together.
inline constexpr std::int64_t kMostStreams = 8;
// Float products prefetch each this far, into the second-level cache.
inline constexpr std::int64_t kStreamAhead = 1024;

// A panel and those after it.
struct Panels {
  std::int64_t count;
  std::int64_t stride;  // In bytes.
};

// The part of y that a panel gives for some rows. Sizes are in bytes.
struct OutputRows {
  std::byte* first = nullptr;
  std::int64_t stride = 0;
  std::int64_t row_bytes = 0;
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
  float zero_code;       // The code of zero, when no zero point is stored. With -min it is 0.
  int code_bits;         // As they are stored.
  int multiplier_bits;   // 0 unless the scales have two levels.
  int superblock_shift;  // A superblock has 2 to this power of groups.
  const float* values;   // Null unless the codes index a table of 16.
};

}  // namespace needlefish::cpu
