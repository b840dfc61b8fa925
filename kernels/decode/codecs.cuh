// Turns codes into pairs of x's type, exactly, but for a power of two that waits for the epilogue.
// Only a table's values may need rounding.
//
// Each codec has
//   pair(words, i)     fragment register i of a step, from the step's one or two words
//   kExponent          which then holds the codes' values times 2 to this power,
//   kOddShift          and for a lane's odd channel times 2 to this one too
//   kIsInteger         whether there is a zero point to subtract
#pragma once

#include "kernels/decode/tables.cuh"
#include "kernels/ptx/fp8.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/record.h"

namespace needlefish::kernels {

template <Code kCode, Element kType, int kTable = 0>
struct Codec;

// A masked integer, read as a float, is already a subnormal in proportion to its value. That holds
// for both nibbles of a byte, so a word of 4-bit codes needs one shift and four masks.
template <Element kType>
struct Codec<Code::kInt4, kType> {
  static constexpr bool kIsInteger = true;
  static constexpr int kExponent = Pair<kType>::kIntegerExponent;
  static constexpr int kOddShift = 4;

  NEEDLEFISH_DEVICE static Pair<kType> pair(const u32* words, int i) {
    return {words[0] >> i / 2 * 8 & 0x000f000fu << i % 2 * 4};
  }
};

// In bf16 the eighth bit is the exponent's lowest, and the first binade continues the subnormals.
template <Element kType>
struct Codec<Code::kInt8, kType> {
  static constexpr bool kIsInteger = true;
  static constexpr int kExponent = Pair<kType>::kIntegerExponent;
  static constexpr int kOddShift = 0;

  NEEDLEFISH_DEVICE static Pair<kType> pair(const u32* words, int i) {
    return {i % 2 == 0 ? words[i / 2] & 0x00ff00ffu : permute_bytes(words[i / 2], 0x4341)};
  }
};

template <Element kType>
struct Codec<Code::kFp8, kType> {
  static constexpr bool kIsInteger = false;
  static constexpr int kExponent = kWidenedFp8Exponent<kType>;
  static constexpr int kOddShift = 0;

  NEEDLEFISH_DEVICE static Pair<kType> pair(const u32* words, int i) {
    return widen_fp8<kType>(words[i / 2], i % 2, i % 2 + 2);
  }
};

// FP4's bits are placed in the wide float as widen_fp8() places those of FP8.
template <Element kType>
struct Codec<Code::kFp4, kType> {
  static constexpr bool kIsInteger = false;
  static constexpr int kExponent = 1 - Pair<kType>::kBias;
  static constexpr int kOddShift = 0;

  NEEDLEFISH_DEVICE static Pair<kType> pair(const u32* words, int i) {
    constexpr int kShift = Pair<kType>::kMantissaBits - 1;
    const int bit = i % 2 * 4;
    const u32 nibbles = words[0] >> i / 2 * 8 & 0x000f000fu << bit;
    // One copy of the nibble gives the magnitude and one the sign. In bf16 they do not overlap, so
    // a multiplication makes both.
    const u32 copies = Pair<kType>::kIsHalf ? nibbles << (kShift - bit) | nibbles << (12 - bit)
                                            : nibbles * ((1u << kShift | 1u << 12) >> bit);
    return {copies & (0x80008000u | 0x00070007u << kShift)};
  }
};

// Registers 0 and 1 share the lookups of their four codes, and so do 2 and 3.
template <Element kType, int kTable>
struct Codec<Code::kTable, kType, kTable> {
  static constexpr bool kIsInteger = false;
  static constexpr int kExponent = table_exponent<kTable>();
  static constexpr int kOddShift = 0;

  NEEDLEFISH_DEVICE static Pair<kType> pair(const u32* words, int i) {
    constexpr BytePlane kLow = byte_plane<kTable, kType>(0);
    constexpr BytePlane kHigh = byte_plane<kTable, kType>(1);
    return {permute_bytes(look_up_bytes(kLow, words[0], i / 2),
                          look_up_bytes(kHigh, words[0], i / 2), i % 2 == 0 ? 0x5140 : 0x7362)};
  }
};

}  // namespace needlefish::kernels
