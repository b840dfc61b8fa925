// Micro-kernels that take a tile of rows through a whole panel, decoding in registers. Each run of
// positions that share a scale is summed on its own, then scaled and added to float sums.
// float_kernels.h gives the rules of `Isa`. `Runs` is the arithmetic, and provides:
//
//   Sum, to_floats(Sum)
//   kTileRows, kTileVectors   the shape of the largest tile that the registers hold
//   kStoredBits, kInputBytes  the size of a weight's code, and of an element of x
//   Runs(weights, band, first row of the tile)
//   sum(run_sums, stream, run, channel), which sets the sums and takes the stream past the run
//
// For one row, the vectors of a tile go on through several panels; see kMostStreams. That row may
// also read a compact weight as it is stored, which run_panels.h expands for more rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/instruction_sets.h"
#include "cpu/isa/groups.h"
#include "cpu/isa/streams.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

template <typename Isa>
std::int64_t steps_in_slot(const PanelBlock& panel) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(panel.slot_size) / kWordPositions);
}

template <typename Isa, typename Runs>
class TileKernelsOf {
 public:
  static constexpr int kLanes = sizeof(typename Isa::Words) / kWordBytes;

  static constexpr int kPanelVectors = kPanelChannels / kLanes;
  static constexpr int kRowPanels = 8 / kPanelVectors;  // Their sums take eight registers.
  static_assert(kRowPanels <= kMostStreams);
  // As they are stored, a panel's codes, scales and minimums are three streams already.
  static constexpr int kStoredRowPanels = kRowPanels < 2 ? kRowPanels : 2;

  template <int kRows, int kPanels = 1, int kStrips = 1, int kBits = Runs::kStoredBits,
            int kLocality = 2>
  using Stream = TileStream<Isa, kBits, kWordPositions * Runs::kInputBytes, kRows, kPanels, kStrips,
                            kLocality>;

  static constexpr TileKernel table() { return {multiply, Runs::kTileRows, kRowPanels}; }
  static constexpr TileKernel table_with_stored() {
    return {multiply, Runs::kTileRows, kRowPanels, multiply_stored, kStoredRowPanels};
  }

  // Fewer rows leave registers for a wider strip of channels.
  static constexpr int strip_vectors(int rows) {
    int vectors = kPanelVectors;
    while (vectors * rows > Runs::kTileRows * Runs::kTileVectors) vectors /= 2;
    return vectors;
  }

  static void multiply(const RunPanel& weights, const TiledBand& band, float* sums) {
    const PanelBlock& panel = weights.panel;
    if (weights.panels.count > 1) {
      const Tile tile{band.inputs, 0, 1, panel.codes + kRowAhead, Stream<1>::kStepBytes};
      return multiply_tile<1, kRowPanels>(weights, band, tile, sums);
    }
    const std::int64_t positions = panel.slots * panel.slot_size;
    // Each tile fetches its rows' share of the next panel, so that memory is busy throughout.
    const std::int64_t step_bytes = weights.ahead_bytes * kWordPositions / positions;
    const std::int64_t most =
        step_bytes < Stream<1>::kStepBytes ? step_bytes : Stream<1>::kStepBytes;
    const std::int64_t whole_share = (most * Runs::kTileRows + band.rows - 1) / band.rows;
    std::int64_t left = most;
    const std::byte* ahead = weights.ahead;
    for (std::int64_t row = 0; row < band.rows; row += Runs::kTileRows) {
      const std::int64_t ahead_stride = whole_share < left ? whole_share : left;
      left -= ahead_stride;
      const Tile tile{band.inputs + row * positions * Runs::kInputBytes, row, band.rows - row,
                      ahead, ahead_stride};
      multiply_tile<Runs::kTileRows>(weights, band, tile, sums + row * kPanelChannels);
      ahead += ahead_stride * (positions / kWordPositions);
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Sum = typename Runs::Sum;

  struct Tile {
    const std::byte* inputs;
    std::int64_t first_row;
    std::int64_t rows_left;
    const std::byte* ahead;  // What to prefetch, and how much for each step.
    std::int64_t ahead_stride;
  };

  // How a tile reads its weights. All but the first are for one row, and a weight as it is stored.
  enum class Source : std::uint8_t { kPlain, kNibbles, kNarrow, kTable };

  // One row's streams are prefetched so far, and into the first-level cache.
  static constexpr std::int64_t kRowAhead = 2 * kStreamAhead;

  template <Source kSource, int kRows, int kPanels, int kStrips>
  static auto make_stream() {
    using Nibbles = Stream<kRows, kPanels, kStrips, 4, /*kLocality=*/3>;
    if constexpr (kSource == Source::kPlain) {
      return Stream<kRows, kPanels, kStrips, Runs::kStoredBits,
                    /*kLocality=*/kPanels == 1 ? 2 : 3>{};
    } else if constexpr (kSource == Source::kNarrow) {
      return NarrowStream<Isa,
                          Stream<kRows, kPanels, kStrips, Runs::kStoredBits, /*kLocality=*/3>>{};
    } else {
      return std::conditional_t<kSource == Source::kTable, TableStream<Isa, Nibbles>, Nibbles>{};
    }
  }

  static void multiply_stored(const RunPanel& weights, const TiledBand& band, float* sums) {
    if (weights.panel.code_bits != 4) return multiply_row<Source::kNarrow>(weights, band, sums);
    multiply_row<Runs::kStoredBits == 4 ? Source::kNibbles : Source::kTable>(weights, band, sums);
  }

  template <Source kSource>
  static void multiply_row(const RunPanel& weights, const TiledBand& band, float* sums) {
    const PanelBlock& panel = weights.panel;
    const std::int64_t step_bytes = kPanelChannels * panel.code_bits;
    const Tile tile{band.inputs, 0, 1, panel.codes + kRowAhead, step_bytes};
    if (weights.panels.count == 1) return multiply_tile<1, 1, kSource>(weights, band, tile, sums);
    multiply_tile<1, kStoredRowPanels, kSource>(weights, band, tile, sums);
  }

  // Whether the float totals fit the registers beside a run's sums, and so need no store for each.
  static constexpr bool has_room_for_totals(int vectors) {
    if constexpr (requires { Isa::kSumRegisters; }) return 2 * vectors <= Isa::kSumRegisters;
    return false;
  }

  // Calls visit(row, vector, offset) for each vector of a strip's float sums.
  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void for_sums(auto visit) {
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const int panel = i / kPanelVectors;
        visit(row, i, (panel * kRows + row) * kPanelChannels + i % kPanelVectors * kLanes);
      }
    }
  }

  // The offset of the scales that one row needs soon. Past the last, those are the next panels'.
  template <int kPanels>
  [[gnu::always_inline]] static std::int64_t later_groups(const RunPanel& weights,
                                                          std::int64_t run) {
    const std::int64_t later = run * weights.run_scale_bytes + 4 * kCacheLine;
    const std::int64_t size = weights.panel.slots * weights.run_scale_bytes;
    return later < size ? later : later - size + kPanels * weights.panels.stride;
  }

  // Asks for the next panel's scales or, for one row, for those of later runs. Reading the next
  // panels' too would leave the processor more streams than it can follow.
  template <Source kSource, int kPanels>
  [[gnu::always_inline]] static void prefetch_groups(const RunPanel& weights, std::int64_t run) {
    const PanelBlock& panel = weights.panel;
#pragma GCC unroll 4
    for (int i = 0; i < kPanels; ++i) {
      const std::int64_t first = i * weights.panels.stride;
      if constexpr (kSource == Source::kPlain && kPanels == 1) {
        __builtin_prefetch(weights.groups_ahead + run * kCacheLine, 0, /*locality=*/2);
      } else {
        const std::int64_t later = first + later_groups<kPanels>(weights, run);
        __builtin_prefetch(panel.scales + later);
        if (panel.zero_point_kind == ZeroPoints::kMinimum)
          __builtin_prefetch(panel.zero_points + later);
      }
    }
  }

  // The scales of a run, for each vector of a strip.
  template <Source kSource, int kPanels, int kVectors>
  [[gnu::always_inline]] static void load_scales(const RunPanel& weights, std::int64_t run,
                                                 std::int64_t channel,
                                                 Floats (&scales)[kPanels][kVectors]) {
    const PanelBlock& panel = weights.panel;
    if constexpr (kSource != Source::kPlain) {
      return load_groups<Isa>(panel, {panel.scales, weights.panels.stride}, panel.slot_group[run],
                              channel, scales);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPanels; ++i) {
      load_group_floats<Isa>(panel.scales + i * weights.panels.stride, panel.scale_type,
                             panel.slot_group[run], channel, scales[i]);
    }
  }

  // Likewise its minimums.
  template <Source kSource, int kPanels, int kVectors>
  [[gnu::always_inline]] static void load_minimums(const RunPanel& weights, std::int64_t run,
                                                   std::int64_t channel,
                                                   Floats (&minimums)[kPanels][kVectors]) {
    const PanelBlock& panel = weights.panel;
    if constexpr (kSource != Source::kPlain) {
      return load_groups<Isa>(panel, {panel.zero_points, weights.panels.stride},
                              panel.slot_group[run], channel, minimums);
    }
    load_group_floats<Isa>(reinterpret_cast<const std::byte*>(weights.minimums),
                           ScaleType::kFloat32, run, channel, minimums[0]);
  }

  // Takes the first kRows rows, or all if there are fewer.
  template <int kRows, int kPanels = 1, Source kSource = Source::kPlain>
  [[gnu::noinline]] static void multiply_tile(const RunPanel& given, const TiledBand& band,
                                              const Tile& tile, float* sums) {
    if constexpr (kRows > 1) {
      if (tile.rows_left < kRows) return multiply_tile<kRows - 1>(given, band, tile, sums);
    }
    constexpr int kStrips = kPanelVectors / strip_vectors(kRows);
    constexpr int kVectors = kPanels * strip_vectors(kRows);
    constexpr bool kHoldsTotals = has_room_for_totals(kRows * kVectors);
    static_assert(kPanels == 1 || kStrips == 1);
    const RunPanel weights = given;  // A copy that no store can alias.
    const PanelBlock& panel = weights.panel;
    const Runs runs(weights, band, tile.first_row);
    const float* const input_sums =
        band.input_sums == nullptr ? nullptr : band.input_sums + tile.first_row * panel.slots;
    auto stream = make_stream<kSource, kRows, kPanels, kStrips>();
    stream.ahead = tile.ahead;
    stream.ahead_stride = tile.ahead_stride / kStrips;
    stream.panel_stride = weights.panels.stride;
    // At this run, one row's prefetches reach the end of the codes, and turn to the next panels.
    const std::int64_t turning_run =
        kPanels == 1 ? -1
                     : panel.slots - kRowAhead / (steps_in_slot<Isa>(panel) * tile.ahead_stride);
    for (std::int64_t channel = 0; channel < kPanelChannels; channel += kVectors * kLanes) {
      stream.start(panel, channel, tile.inputs);
      float* strip_sums = sums + channel;
      Floats totals[kRows][kVectors];
      const auto load = [&](int row, int i, std::int64_t offset) __attribute__((always_inline)) {
        __builtin_memcpy(&totals[row][i], strip_sums + offset, sizeof(Floats));
      };
      const auto store = [&](int row, int i, std::int64_t offset) __attribute__((always_inline)) {
        __builtin_memcpy(strip_sums + offset, &totals[row][i], sizeof(Floats));
      };
      if constexpr (kHoldsTotals) for_sums<kRows, kVectors>(load);
      for (std::int64_t run = 0; run < panel.slots; ++run) {
        prefetch_groups<kSource, kPanels>(weights, run);
        if (kPanels > 1 && run == turning_run)
          stream.ahead = panel.codes + kPanels * weights.panels.stride;
        Sum run_sums[kRows][kVectors];
        runs.sum(run_sums, stream, run, channel);
        // Otherwise GCC carries the sums from run to run, in registers that it then has to spill.
        if constexpr (!kHoldsTotals) asm("" : "+r"(strip_sums));
        constexpr int kWidth = kVectors / kPanels;
        Floats scales[kPanels][kWidth];
        load_scales<kSource>(weights, run, channel, scales);
        for_sums<kRows, kVectors>(
            [&](int row, int i, std::int64_t offset) __attribute__((always_inline)) {
              if constexpr (!kHoldsTotals) load(row, i, offset);
              totals[row][i] = Isa::multiply_add(Runs::to_floats(run_sums[row][i]),
                                                 scales[i / kWidth][i % kWidth], totals[row][i]);
              if constexpr (!kHoldsTotals) store(row, i, offset);
            });
        // Panels that go together have minimums only as they are stored.
        if ((kSource == Source::kPlain && kPanels > 1) || input_sums == nullptr) continue;
        load_minimums<kSource>(weights, run, channel, scales);
        for_sums<kRows, kVectors>(
            [&](int row, int i, std::int64_t offset) __attribute__((always_inline)) {
              if constexpr (!kHoldsTotals) load(row, i, offset);
              totals[row][i] = Isa::multiply_add(Isa::broadcast(input_sums[run * kRows + row]),
                                                 scales[i / kWidth][i % kWidth], totals[row][i]);
              if constexpr (!kHoldsTotals) store(row, i, offset);
            });
      }
      if constexpr (kHoldsTotals) for_sums<kRows, kVectors>(store);
    }
  }
};

}  // namespace needlefish::cpu
