// Runs of integer products, for tile_kernels.h, over a `Dot` of dots.h. integer_product.cpp
// explains the terms that account for zero points.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/instruction_sets.h"
#include "cpu/isa/dots.h"
#include "cpu/isa/groups.h"
#include "cpu/isa/tile_kernels.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// If kRunSize is not 0, every run must have so many positions, and their loop is unrolled.
template <typename Isa, int kBits, typename Dot, std::int64_t kRunSize = 0>
class IntegerRuns {
  using Words = typename Isa::Words;
  using Tiles = TileKernelsOf<Isa, IntegerRuns>;

 public:
  using Sum = Words;
  static constexpr int kTileRows = Dot::kTileRows;
  static constexpr int kTileVectors = Dot::kTileVectors;
  static constexpr int kStoredBits = kBits;
  static constexpr int kInputBytes = 1;

  static constexpr IntegerWidthKernels table(ShortRunKernels short_runs = {}) {
    return {Tiles::table_with_stored(), short_runs, sum_codes, Dot::kCodeOffset};
  }

  IntegerRuns(const RunPanel& weights, const TiledBand& band, std::int64_t first_row)
      : weights_(weights),
        run_terms_(band.run_terms + first_row * weights.panel.slots),
        zero_points_(band.zero_points == nullptr ? nullptr : band.zero_points + first_row) {}

  static typename Isa::Floats to_floats(Words sums) { return cpu::to_floats<Isa>(sums); }

  template <int kRows, int kVectors, typename Stream>
  [[gnu::always_inline]] void sum(Words (&sums)[kRows][kVectors], Stream& stream, std::int64_t run,
                                  std::int64_t channel) const {
    const Stream start = stream;
    if constexpr (requires { Dot::add(sums, stream, kDecode, 1); }) {
      clear(sums);  // The terms then take the place of the zeros, which saves adding them.
      add_terms(sums, run, channel);
      Dot::add(sums, stream, kDecode, steps());
    } else {
      Dot::sum(sums, stream, kDecode, steps());
      add_terms(sums, run, channel);
    }
    if constexpr (kRows == 1) {  // One row finds the sums of codes here, unless it was given them.
      if (zero_points_ == nullptr || weights_.code_sums != nullptr) return;
      Ones<Stream> again{start};
      // Otherwise GCC keeps the decoded codes for this on the stack, even when x has no zero point.
      asm volatile("" : "+r"(again.weights));
      Words code_sums[1][kVectors];
      Dot::sum(code_sums, again, kDecode, steps());
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[0][i] -= code_sums[0][i] * broadcast(zero_points_[0]);
    }
  }

 private:
  [[nodiscard]] auto steps() const {
    if constexpr (kRunSize != 0) {
      return std::integral_constant<std::int64_t, kRunSize / kWordPositions>();
    } else {
      return steps_in_slot<Isa>(weights_.panel);
    }
  }

  // Adds what the zero points of x and of the weights contribute to a run.
  template <int kRows, int kVectors>
  [[gnu::always_inline]] void add_terms(Words (&sums)[kRows][kVectors], std::int64_t run,
                                        std::int64_t channel) const {
    const PanelBlock& panel = weights_.panel;
    const std::int32_t* const terms = run_terms_ + run * kRows;
    if (panel.zero_point_kind != ZeroPoints::kInteger) {
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) sums[row][i] += broadcast(terms[row]);
      }
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const Words stored = load_small_integers<Isa, kBits>(
            panel.zero_points + i / Tiles::kPanelVectors * weights_.panels.stride,
            panel.slot_group[run], channel + i % Tiles::kPanelVectors * Tiles::kLanes);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row)
          sums[row][i] += (stored - Dot::kCodeOffset) * broadcast(terms[row]);
      }
    }
    if (weights_.code_sums != nullptr) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const std::int64_t index = i / Tiles::kPanelVectors * panel.slots + run;
        Words code_sums;
        __builtin_memcpy(&code_sums,
                         weights_.code_sums + index * kPanelChannels + channel +
                             i % Tiles::kPanelVectors * Tiles::kLanes,
                         sizeof code_sums);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row)
          sums[row][i] -= code_sums * broadcast(zero_points_[row]);
      }
    }
  }

  static Words broadcast(std::int32_t value) { return Words{} + static_cast<std::uint32_t>(value); }

  // A byte for each of the first or the last four positions of a step.
  static constexpr auto kDecode = [](const auto& stream, int half, int vector) -> Words {
    return stream.quad(half, vector) ^ (Dot::kCodeOffset * kEachByte);
  };

  // Sums of codes are products with a token of ones.
  template <typename Stream>
  struct Ones : Stream {
    [[nodiscard]] static Words inputs(int /*half*/, int /*row*/) { return Words{} + kEachByte; }
  };

  static void sum_codes(const PanelBlock& panel, std::uint32_t* code_sums) {
    constexpr int kVectors = Tiles::strip_vectors(1);
    for (std::int64_t channel = 0; channel < kPanelChannels; channel += kVectors * Tiles::kLanes) {
      Ones<typename Tiles::template Stream<0>> stream{
          {.weights = panel.codes + channel * kWordBytes, .ahead = panel.codes}};
      for (std::int64_t run = 0; run < panel.slots; ++run) {
        Words sums[1][kVectors];
        Dot::sum(sums, stream, kDecode, steps_in_slot<Isa>(panel));
        __builtin_memcpy(code_sums + run * kPanelChannels + channel, sums, sizeof sums);
      }
    }
  }

  const RunPanel& weights_;
  const std::int32_t* run_terms_;
  const std::int32_t* zero_points_;
};

template <typename Isa, int kBits, typename Dot, std::int64_t kRunSize>
inline constexpr TileKernel kShortRuns =
    TileKernelsOf<Isa, IntegerRuns<Isa, kBits, Dot, kRunSize>>::table();

template <typename Isa, int kBits, typename Dot>
constexpr ShortRunKernels short_runs_of() {
  return {&kShortRuns<Isa, kBits, Dot, 16>, &kShortRuns<Isa, kBits, Dot, 32>};
}

template <typename Isa, typename NibbleDot, typename ByteDot>
constexpr IntegerKernels integer_kernels_of(ShortRunKernels short_nibbles = {},
                                            ShortRunKernels short_bytes = {}) {
  return {IntegerRuns<Isa, 4, NibbleDot>::table(short_nibbles),
          IntegerRuns<Isa, 8, ByteDot>::table(short_bytes)};
}

}  // namespace needlefish::cpu
