// The layout of each of GGUF's blocks that a scheme can hold. The offsets are in bytes.
//
// A type has kCodes codes in kBytes bytes. `codes` gives them unsigned, and `scales` and `minimums`
// give a value for each group, such that W = code * scale + minimum. Where there is no minimum, an
// integer's zero is its middle code, as in GGUF.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/float_bits.h"

namespace needlefish::formats::gguf {

using Block = const std::uint8_t*;
template <std::size_t Count>
using Fields = std::array<std::uint8_t, Count>;

// GGUF stores fields in planes. Of each `Width` bytes, the lowest `Bits` bits hold `Width`
// consecutive fields, the next bits hold the fields that follow, and so on.
template <std::size_t Count, int Bits, int Width>
Fields<Count> planes(Block bytes) {
  constexpr int kPlanes = 8 / Bits;
  Fields<Count> fields;  // NOLINT(*-member-init): the loops fill it.
  for (std::size_t first = 0; first < Count; first += std::size_t{kPlanes} * Width) {
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) {
      for (int i = 0; i < Width; ++i) {
        fields[first + plane * Width + i] = bytes[i] >> (plane * Bits) & ((1 << Bits) - 1);
      }
    }
    bytes += Width;
  }
  return fields;
}

// Joins fields whose low and high bits are stored apart.
template <int LowBits, std::size_t Count>
Fields<Count> joined(Fields<Count> low, const Fields<Count>& high) {
  for (std::size_t i = 0; i < Count; ++i) low[i] |= high[i] << LowBits;
  return low;
}

// The bits of a float16, as the one scale or minimum of a block.
inline std::array<std::uint16_t, 1> half(Block bytes) {
  return {static_cast<std::uint16_t>(bytes[0] | bytes[1] << 8)};
}

// The second level of a K-quant's scales: a float16 factor times a small integer for each group,
// which is stored plus `offset`. The products have at most 18 bits, so they are exact.
template <std::size_t Count>
std::array<float, Count> multiples(float factor, const Fields<Count>& multipliers, int offset = 0) {
  std::array<float, Count> products{};
  for (std::size_t i = 0; i < Count; ++i) {
    products[i] = factor * static_cast<float>(multipliers[i] - offset);
  }
  return products;
}

inline float factor(Block bytes) { return float16_to_float(half(bytes)[0]); }

// Reads int8 values, each plus 128.
template <std::size_t Count>
Fields<Count> unsigned_bytes(Block bytes) {
  Fields<Count> fields;  // NOLINT(*-member-init): the loop fills it.
  for (std::size_t i = 0; i < Count; ++i) fields[i] = bytes[i] ^ 0x80;
  return fields;
}

// The twelve bytes in which Q4_K and Q5_K have eight 6-bit multipliers for their scales (`which` is
// 0), and eight for their minimums (1). The first four of each take the low bits of a byte. The
// other four take the top two bits of those bytes, and half of each of the last four bytes.
inline Fields<8> six_bit_multipliers(Block bytes, int which) {
  Fields<8> multipliers{};
  for (int i = 0; i < 4; ++i) {
    const std::uint8_t shared = bytes[4 * which + i];
    multipliers[i] = shared & 0x3F;
    multipliers[4 + i] = (bytes[8 + i] >> (4 * which) & 0xF) | (shared >> 6) << 4;
  }
  return multipliers;
}

// NOLINTBEGIN(readability-identifier-naming): these are GGUF's own names.

// IQ4_NL's blocks are the same.
struct Q4_0 {
  static constexpr int kCodes = 32, kBytes = 18;
  static auto scales(Block block) { return half(block); }
  static auto codes(Block block) { return planes<32, 4, 16>(block + 2); }
};

struct Q4_1 {
  static constexpr int kCodes = 32, kBytes = 20;
  static auto scales(Block block) { return half(block); }
  static auto minimums(Block block) { return half(block + 2); }
  static auto codes(Block block) { return planes<32, 4, 16>(block + 4); }
};

struct Q5_0 {
  static constexpr int kCodes = 32, kBytes = 22;
  static auto scales(Block block) { return half(block); }
  static auto codes(Block block) {
    return joined<4>(planes<32, 4, 16>(block + 6), planes<32, 1, 1>(block + 2));
  }
};

struct Q5_1 {
  static constexpr int kCodes = 32, kBytes = 24;
  static auto scales(Block block) { return half(block); }
  static auto minimums(Block block) { return half(block + 2); }
  static auto codes(Block block) {
    return joined<4>(planes<32, 4, 16>(block + 8), planes<32, 1, 1>(block + 4));
  }
};

struct Q8_0 {
  static constexpr int kCodes = 32, kBytes = 34;
  static auto scales(Block block) { return half(block); }
  static auto codes(Block block) { return unsigned_bytes<32>(block + 2); }
};

struct Q2_K {
  static constexpr int kCodes = 256, kBytes = 84;
  // A byte holds a group's two multipliers, that of its scale in the low half.
  static Fields<16> multipliers(Block block, int shift) {
    Fields<16> fields{};
    for (int i = 0; i < 16; ++i) fields[i] = block[i] >> shift & 0xF;
    return fields;
  }
  static auto scales(Block block) { return multiples(factor(block + 80), multipliers(block, 0)); }
  static auto minimums(Block block) {
    return multiples(-factor(block + 82), multipliers(block, 4));
  }
  static auto codes(Block block) { return planes<256, 2, 32>(block + 16); }
};

struct Q3_K {
  static constexpr int kCodes = 256, kBytes = 110;
  static auto scales(Block block) {
    return multiples(factor(block + 108),
                     joined<4>(planes<16, 4, 8>(block + 96), planes<16, 2, 4>(block + 104)), 32);
  }
  static auto codes(Block block) {
    return joined<2>(planes<256, 2, 32>(block + 32), planes<256, 1, 32>(block));
  }
};

struct Q4_K {
  static constexpr int kCodes = 256, kBytes = 144;
  static auto scales(Block block) {
    return multiples(factor(block), six_bit_multipliers(block + 4, 0));
  }
  static auto minimums(Block block) {
    return multiples(-factor(block + 2), six_bit_multipliers(block + 4, 1));
  }
  static auto codes(Block block) { return planes<256, 4, 32>(block + 16); }
};

struct Q5_K {
  static constexpr int kCodes = 256, kBytes = 176;
  static auto scales(Block block) { return Q4_K::scales(block); }
  static auto minimums(Block block) { return Q4_K::minimums(block); }
  static auto codes(Block block) {
    return joined<4>(planes<256, 4, 32>(block + 48), planes<256, 1, 32>(block + 16));
  }
};

struct Q6_K {
  static constexpr int kCodes = 256, kBytes = 210;
  static auto scales(Block block) {
    return multiples(factor(block + 208), unsigned_bytes<16>(block + 192), 128);
  }
  static auto codes(Block block) {
    return joined<4>(planes<256, 4, 64>(block), planes<256, 2, 32>(block + 128));
  }
};

struct IQ4_XS {
  static constexpr int kCodes = 256, kBytes = 136;
  static auto scales(Block block) {
    return multiples(factor(block),
                     joined<4>(planes<8, 4, 1>(block + 4), planes<8, 2, 1>(block + 2)), 32);
  }
  static auto codes(Block block) { return planes<256, 4, 16>(block + 8); }
};

struct MXFP4 {
  static constexpr int kCodes = 32, kBytes = 17;
  static Fields<1> scales(Block block) { return {block[0]}; }
  static auto codes(Block block) { return planes<32, 4, 16>(block + 1); }
};

// NOLINTEND(readability-identifier-naming)

}  // namespace needlefish::formats::gguf
