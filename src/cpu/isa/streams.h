// Streams feed the kernels of tile_kernels.h. Each walks along a strip of a panel and a tile of x,
// a step of kWordPositions positions at a time, and provides:
//
//   start(panel, channel, x)  goes to the first step of a strip
//   quad(half, vector)        a byte for each of the step's first four positions, or its last four
//   inputs(index, row)        a word of x
//   advance()
//
// float_kernels.h describes `Isa`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa/quads.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// Reads nibbles, bytes or floats. The strip may go on through several whole panels, or be one of a
// panel's kStrips. kLocality is that of its prefetches.
template <typename Isa, int kStoredBits, std::int64_t kRowBytes, int kRows, int kPanels,
          int kStrips, int kLocality>
struct TileStream {
  using Words = typename Isa::Words;
  static constexpr std::int64_t kStepBytes = kWordPositions * kPanelChannels * kStoredBits / 8;
  static constexpr int kPanelVectors = kWordRowBytes / sizeof(Words);

  void start(const PanelBlock& panel, std::int64_t channel, const std::byte* tile) {
    weights = panel.codes + channel * kWordBytes;
    x = tile;
  }

  [[nodiscard]] const std::byte* first_word(int vector) const {
    return weights + vector / kPanelVectors * panel_stride + vector % kPanelVectors * sizeof(Words);
  }

  // Word number `index` of each channel in this step.
  [[nodiscard]] Words codes(int index, int vector) const {
    Words words;
    __builtin_memcpy(&words, first_word(vector) + index * kWordRowBytes, sizeof words);
    return words;
  }

  [[nodiscard]] Words quad(int half, int vector) const {
    if constexpr (kStoredBits == 8) return codes(half, vector);
    return codes(0, vector) >> (4 * half) & 0xF * kEachByte;
  }

  // Word number `index` of a row in this step, in every lane.
  [[nodiscard]] Words inputs(int index, int row) const {
    std::uint32_t word = 0;
    __builtin_memcpy(&word, x + row * kRowBytes + index * kWordBytes, sizeof word);
    return Words{} + word;
  }

  void advance() {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma GCC unroll 8
      for (std::int64_t line = 0; line < kStepBytes / kStrips; line += kCacheLine) {
        __builtin_prefetch(ahead + panel * panel_stride + line, 0, kLocality);
      }
    }
    ahead += ahead_stride;
    weights += kStepBytes;
    x += kRows * kRowBytes;
  }

  const std::byte* weights;
  const std::byte* x;
  const std::byte* ahead;
  std::int64_t ahead_stride;
  std::int64_t panel_stride;
};

// Reads narrow codes in the place of a TileStream's nibbles or bytes.
template <typename Isa, typename Stream>
struct NarrowStream : Stream {
  using Words = typename Isa::Words;

  void start(const PanelBlock& panel, std::int64_t channel, const std::byte* tile) {
    Stream::start(panel, channel, tile);
    bits = panel.code_bits;
    first_bit = 0;
    mask = Words{} + ((1U << bits) - 1) * kEachByte;
  }

  [[nodiscard]] Words quad(int half, int vector) const {
    const std::byte* const row = this->first_word(vector);
    if constexpr (Stream::kStepBytes == kWordRowBytes) {  // One window holds both quads.
      return load_window<Isa>(row, first_bit, 2 * bits) >> (half * bits) & mask;
    }
    return load_window<Isa>(row, first_bit + half * bits, bits) & mask;
  }

  void advance() {
    Stream::advance();
    this->weights -= Stream::kStepBytes;  // Windows count from the first row.
    first_bit += 2 * bits;
  }

  int bits;
  std::uint64_t first_bit;
  Words mask;
};

// Reads a TileStream's nibbles as the bytes that they stand for.
template <typename Isa, typename Stream>
struct TableStream : Stream {
  void start(const PanelBlock& panel, std::int64_t channel, const std::byte* tile) {
    Stream::start(panel, channel, tile);
    table = ByteTable<Isa>(panel.values);
  }

  [[nodiscard]] typename Isa::Words quad(int half, int vector) const {
    return table.look_up(Stream::quad(half, vector));
  }

  ByteTable<Isa> table;
};

}  // namespace needlefish::cpu
