// Brings codes to the bytes of a word: narrow ones from the streams of bits that panel.h describes,
// and the values of a table. float_kernels.h describes `Isa`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa/inline.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// For each shift, the bits of a word's bytes that come from the same byte.
inline constexpr std::uint32_t kUnshiftedBits[8] = {0xFFFFFFFF, 0x7F7F7F7F, 0x3F3F3F3F, 0x1F1F1F1F,
                                                    0x0F0F0F0F, 0x07070707, 0x03030303, 0x01010101};

// A window is `width` bits, at most 8, of each stream, from `first_bit` on. They become the lowest
// of each byte, with anything above them. `codes` are a vector of channels in the first row.
template <typename Isa>
NEEDLEFISH_KERNEL_INLINE typename Isa::Words load_window(const std::byte* codes,
                                                         std::uint64_t first_bit, int width) {
  using Words = typename Isa::Words;
  const auto row_with = [=](std::uint64_t bit) {
    Words words;
    __builtin_memcpy(&words, codes + bit / 8 * kWordRowBytes, sizeof words);
    return words;
  };
  const int shift = static_cast<int>(first_bit % 8);
  const Words low = row_with(first_bit) >> shift;
  // A test at run time would cost more than it saves.
  if (__builtin_constant_p(shift + width) && shift + width <= 8) return low;
  const Words high = row_with(first_bit + width - 1) << (8 - shift);
  return high ^ ((low ^ high) & kUnshiftedBits[shift]);
}

// A table's whole numbers, as 8-bit codes whose zero point is kByteZero.
template <typename Isa>
class ByteTable {
 public:
  ByteTable() = default;
  explicit ByteTable(const float* values) {
    for (int code = 0; code < 16; ++code) {
      bytes_[code] = static_cast<std::byte>(static_cast<int>(values[code]) + kByteZero);
    }
  }

  [[nodiscard]] typename Isa::Words look_up(typename Isa::Words quads) const {
    return Isa::look_up_bytes(bytes_, quads);
  }

 private:
  std::byte bytes_[16] = {};
};

}  // namespace needlefish::cpu
