// Codes of 2, 3, 5 and 6 bits are decoded as nibbles or bytes, but stored without the spare bits.
//
// A run is one lane's 32 codes: 4 words of nibbles, or 8 of bytes. Squeezed, it has as many words
// as a code has bits. The first wide words stay as they are, and the others are spread over the
// spare bits of those. With 3 bits, each nibble of the three stored words has one bit to spare, and
// together they hold that nibble of the fourth wide word.
#pragma once

#include "layout/record.h"

namespace needlefish::layout {

// The bits from `first` to `end` of each nibble or byte of a word.
constexpr u32 field_mask(Code code, int first, int end) {
  return ((1U << end) - (1U << first)) * (bits_of(code) == 4 ? 0x11111111U : 0x01010101U);
}

// The part of a wide word's codes that lies in one stored word. It may be empty.
struct Piece {
  u32 mask;   // In the wide word.
  int shift;  // It is stored this far to the left, or to the right if that is negative.
};

constexpr Piece piece_of(RecordFormat format, int wide, int stored) {
  const int bits = format.squeezed_bits;
  if (wide < bits) return {wide == stored ? field_mask(format.code, 0, bits) : 0, 0};
  // The spare bits of a field in all the stored words form one string, which the codes share.
  const int spare = bits_of(format.code) - bits;
  const int start = stored * spare - (wide - bits) * bits;
  const int first = larger(start, 0);
  const int end = smaller(start + spare, bits);
  return {first < end ? field_mask(format.code, first, end) : 0, bits - start};
}

// One wide word of a run, whose stored words are `stored(0)` and on.
template <class Stored>
constexpr u32 widen_word(RecordFormat format, int wide, Stored stored) {
  u32 word = 0;
  for (int i = 0; i < format.squeezed_bits; ++i) {
    const Piece piece = piece_of(format, wide, i);
    if (piece.mask == 0) continue;
    word |= (piece.shift >= 0 ? stored(i) >> piece.shift : stored(i) << -piece.shift) & piece.mask;
  }
  return word;
}

// A lane loads a run in two parts, because a load is 4, 8 or 16 bytes. The run of a slab holds
// every lane's head, and then every lane's rest.
constexpr int head_bytes(RecordFormat format) { return format.squeezed_bits < 4 ? 8 : 16; }
constexpr int rest_bytes(RecordFormat format) {
  return 4 * format.squeezed_bits - head_bytes(format);
}

// The byte offset in a record of one stored word.
constexpr int squeezed_offset(RecordFormat format, int slab, int run, int lane, int stored) {
  const int start = slab * slab_bytes(format) + run * kLanes * 4 * format.squeezed_bits;
  const int head = head_bytes(format);
  if (4 * stored < head) return start + lane * head + 4 * stored;
  return start + kLanes * head + lane * rest_bytes(format) + 4 * stored - head;
}

}  // namespace needlefish::layout
