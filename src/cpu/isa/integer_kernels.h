// The integer micro-kernels, written once over an `Isa`, whose rules float_kernels.h gives, and a
// `Dot` of dots.h. integer_product.cpp explains the terms that account for zero points.
#pragma once

#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/isa/dots.h"
#include "cpu/isa/groups.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// Walks along a strip of a panel and a tile of x, a step of kWordPositions positions at a time.
// `half` picks the first or the last four of those.
template <typename Isa, int kStoredBits, int kCodeOffset, int kRows>
struct CodeStream {
  using Words = typename Isa::Words;
  static constexpr std::int64_t kStepBytes = kWordPositions * kPanelChannels * kStoredBits / 8;

  [[nodiscard]] Words codes(int half, int vector) const {
    Words words;
    const std::int64_t offset = kStoredBits == 8 ? half * kStepBytes / 2 : 0;
    __builtin_memcpy(&words, weights + offset + vector * sizeof words, sizeof words);
    return kStoredBits == 8 ? words ^ (kCodeOffset * 0x01010101U)
                            : words >> (4 * half) & 0x0F0F0F0FU;
  }

  // In every lane.
  [[nodiscard]] Words inputs(int half, int row) const {
    std::uint32_t word = 0;
    __builtin_memcpy(&word, x + row * kWordPositions + half * sizeof word, sizeof word);
    return Words{} + word;
  }

  void advance() {
    for (std::int64_t line = 0; line < kStepBytes; line += kCacheLine) {
      __builtin_prefetch(ahead + line, 0, 2);
    }
    ahead += ahead_stride;
    weights += kStepBytes;
    x += kRows * kWordPositions;
  }

  const std::byte* weights;
  const std::int8_t* x;
  const std::byte* ahead;
  std::int64_t ahead_stride;
};

template <typename Isa, int kStoredBits, typename Dot>
class IntegerKernelsOf {
 public:
  static constexpr IntegerWidthKernels table() {
    return {multiply, sum_codes, Dot::kTileRows, Dot::kCodeOffset};
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  template <int kRows>
  using Stream = CodeStream<Isa, kStoredBits, Dot::kCodeOffset, kRows>;

  static constexpr int kLanes = sizeof(Words) / sizeof(std::uint32_t);
  static constexpr std::int64_t kChannelBytes = sizeof(std::uint32_t);

  // Fewer rows leave registers for a wider strip of channels.
  static constexpr int strip_vectors(int rows) {
    int vectors = kPanelChannels / kLanes;
    while (vectors * rows > Dot::kTileRows * Dot::kTileVectors) vectors /= 2;
    return vectors;
  }

  template <typename Vector>
  static Vector load(const void* source) {
    Vector values;
    __builtin_memcpy(&values, source, sizeof values);
    return values;
  }

  static Words broadcast(std::int32_t value) { return Words{} + static_cast<std::uint32_t>(value); }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void start_run(Words (&tile)[kRows][kVectors],
                                               const IntegerPanel& weights, const TokenBand& x,
                                               std::int64_t run, std::int64_t channel) {
    const PanelBlock& panel = weights.panel;
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) tile[row][i] = broadcast(x.run_terms[run * kRows + row]);
    }
    if (panel.zero_point_kind != ZeroPoints::kNone) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const Words zero_points =
            load_integer_zero_points<Isa, kStoredBits>(panel.zero_points, panel.slot_group[run],
                                                       channel + i * kLanes) -
            Dot::kCodeOffset;
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) tile[row][i] *= zero_points;
      }
    }
    if (weights.code_sums != nullptr) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const auto code_sums =
            load<Words>(weights.code_sums + run * kPanelChannels + channel + i * kLanes);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row)
          tile[row][i] -= code_sums * broadcast(x.zero_points[row]);
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void finish_run(const Words (&tile)[kRows][kVectors],
                                                const PanelBlock& panel, std::int64_t run,
                                                std::int64_t channel, float* sums) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const Floats scales = load_group_floats<Isa>(panel.scales, panel.scale_type,
                                                   panel.slot_group[run], channel + i * kLanes);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        float* const target = sums + row * kPanelChannels + channel + i * kLanes;
        const Floats total =
            Isa::multiply_add(to_floats<Isa>(tile[row][i]), scales, load<Floats>(target));
        __builtin_memcpy(target, &total, sizeof total);
      }
    }
  }

  // Takes the first kRows rows, or all if there are fewer. On the way it fetches `ahead_stride`
  // bytes for each step, from `ahead` on.
  template <int kRows>
  [[gnu::noinline]] static void multiply_tile(const IntegerPanel& weights, const TokenBand& x,
                                              const std::byte* ahead, std::int64_t ahead_stride,
                                              float* sums) {
    if constexpr (kRows > 1) {
      if (x.rows < kRows) return multiply_tile<kRows - 1>(weights, x, ahead, ahead_stride, sums);
    }
    constexpr int kVectors = strip_vectors(kRows);
    constexpr int kStrips = kPanelChannels / (kVectors * kLanes);
    const PanelBlock& panel = weights.panel;
    Stream<kRows> stream{.ahead = ahead, .ahead_stride = ahead_stride / kStrips};
    for (std::int64_t channel = 0; channel < kPanelChannels; channel += kVectors * kLanes) {
      stream.weights = panel.codes + channel * kChannelBytes;
      stream.x = x.codes;
      for (std::int64_t run = 0; run < panel.slots; ++run) {
        Words tile[kRows][kVectors];
        __builtin_prefetch(panel.scales + weights.next_panel + run * 64, 0, 2);
        start_run(tile, weights, x, run, channel);
        Dot::add(tile, stream, panel.slot_size / kWordPositions);
        // Otherwise GCC carries the sums from run to run, in registers that it then has to spill.
        asm("" : "+r"(sums));
        finish_run(tile, panel, run, channel, sums);
      }
    }
  }

  static void multiply(const IntegerPanel& weights, const TokenBand& band, float* sums) {
    const PanelBlock& panel = weights.panel;
    const std::int64_t positions = panel.slots * panel.slot_size;
    // Each tile fetches its share of the next panel, so that memory is busy throughout.
    const std::int64_t tiles = (band.rows + Dot::kTileRows - 1) / Dot::kTileRows;
    const std::int64_t ahead_stride = Stream<1>::kStepBytes / tiles;
    const std::byte* ahead = panel.codes + weights.next_panel;
    for (std::int64_t row = 0; row < band.rows; row += Dot::kTileRows) {
      const TokenBand x{band.codes + row * positions, band.run_terms + row * panel.slots,
                        band.zero_points + row, band.rows - row};
      multiply_tile<Dot::kTileRows>(weights, x, ahead, ahead_stride, sums + row * kPanelChannels);
      ahead += ahead_stride * (positions / kWordPositions);
    }
  }

  // As products with a token of ones.
  static void sum_codes(const PanelBlock& panel, std::uint32_t* code_sums) {
    struct Ones : Stream<0> {
      [[nodiscard]] static Words inputs(int /*half*/, int /*row*/) { return Words{} + 0x01010101U; }
    };
    constexpr int kVectors = strip_vectors(1);
    for (std::int64_t channel = 0; channel < kPanelChannels; channel += kVectors * kLanes) {
      Ones stream{{.weights = panel.codes + channel * kChannelBytes, .ahead = panel.codes}};
      for (std::int64_t run = 0; run < panel.slots; ++run) {
        Words tile[1][kVectors] = {};
        Dot::add(tile, stream, panel.slot_size / kWordPositions);
        __builtin_memcpy(code_sums + run * kPanelChannels + channel, tile, sizeof tile);
      }
    }
  }
};

template <typename Isa, typename NibbleDot, typename ByteDot>
constexpr IntegerKernels integer_kernels_of() {
  return {IntegerKernelsOf<Isa, 4, NibbleDot>::table(), IntegerKernelsOf<Isa, 8, ByteDot>::table()};
}

}  // namespace needlefish::cpu
