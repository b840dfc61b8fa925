// Micro-kernels for a matrix unit such as AMX, whose registers hold 16 rows of 64 bytes. Four of
// them sum a tile of 32 rows of x by a panel. 8-bit codes and bfloat16 weights are packed as the
// unit reads them, and nibbles are first widened, a block at a time, for all the tiles to share.
//
// float_kernels.h gives the rules of `Isa`. A `Unit` provides:
//
//   Unit(step_bytes)         takes the registers, for steps of so many bytes of each row of x
//   clear<kHalves>()         zeroes the sums of the first 16 rows, or of all 32
//   load<kHalves>(sums)      reads those sums from [32][kPanelChannels] words
//   store<kHalves>(sums)     writes them there
//   add<kHalves, kOperands>(x, weights)
//                            adds one step: [32][step_bytes] of x by [step_bytes / 4][32] words
//
// Rows past the end of a tile are multiplied too, and their sums are never used.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/isa/groups.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

inline constexpr std::int64_t kMatrixRows = 16;
inline constexpr std::int64_t kMatrixRowBytes = 64;

// With integers, x is signed.
enum class Operands : std::uint8_t { kSignedCodes, kUnsignedCodes, kBfloat16 };

template <typename Isa, typename Unit, int kStoredBits, int kInputBytes>
class MatrixKernel {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr bool kIsInteger = kInputBytes == 1;
  static constexpr bool kWidens = kStoredBits == 4;
  static constexpr Operands kOperands = !kIsInteger ? Operands::kBfloat16
                                        : kWidens   ? Operands::kSignedCodes
                                                    : Operands::kUnsignedCodes;
  static constexpr int kLanes = sizeof(Words) / kWordBytes;
  static constexpr int kVectors = kPanelChannels / kLanes;
  static constexpr std::int64_t kTileRows = 2 * kMatrixRows;
  static constexpr std::int64_t kBandTiles = 8;
  // A block's weights stay in the first-level cache while the tiles of x pass through it.
  // Bytes gain from fewer blocks, between which their sums leave the unit. A block of bfloat16 is
  // summed in one float, so a longer one would lose accuracy.
  static constexpr std::int64_t kBlockBytes = (kStoredBits == 8 ? 32 : 16) * 1024;
  // Steps that take only part of each cache line of x would otherwise wait for it.
  static constexpr std::int64_t kInputsAhead = 2048;
  static constexpr std::int64_t kPositionBytes = kPanelChannels * kInputBytes;
  static constexpr std::int64_t kBlockSize = kBlockBytes / kPositionBytes;
  // So many runs are scaled together, which spares reading and writing the float sums for each.
  static constexpr int kBatchRuns = 4;

 public:
  static constexpr TileKernel table() {
    return {.multiply = multiply,
            .tile_rows = kTileRows,
            .row_panels = 1,
            .most_step_positions = kMatrixRowBytes / kInputBytes,
            .band_bytes = 1 << 20,  // Half of the second-level cache.
            .most_band_rows = kBandTiles * kTileRows};
  }

 private:
  struct alignas(kCacheLine) RunSums {
    Words rows[kTileRows][kVectors];
  };

  // Some positions that are either whole runs of one size, or a part of one run.
  struct Block {
    std::int64_t first;
    std::int64_t count;
    const std::byte* weights;  // As the unit reads them.
  };

  static void multiply(const RunPanel& weights, const TiledBand& band, float* sums) {
    MatrixKernel(weights, band).multiply_band(sums);
  }

  MatrixKernel(const RunPanel& weights, const TiledBand& band)
      : weights_(weights),
        panel_(weights_.panel),
        band_(band),
        positions_(panel_.slots * panel_.slot_size),
        unit_(band.step_positions * kInputBytes),
        ahead_(weights.ahead),
        output_(band.outputs.first),
        outputs_(band.outputs.row_bytes > 0 ? band.rows : 0) {
    const std::int64_t tiles = (band.rows + kTileRows - 1) / kTileRows;
    steps_ = tiles * positions_ / band.step_positions;
    ahead_stride_ = (weights.ahead_bytes + steps_ - 1) / steps_;
  }

  static std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

  [[gnu::always_inline]] void multiply_band(float* sums) {
    const std::int64_t run_size = panel_.slot_size;
    const std::int64_t stretch = kBlockSize % run_size == 0 ? positions_ : run_size;
    for (Block block{}; block.first < positions_; block.first += block.count) {
      block.count = least(kBlockSize, stretch - block.first % stretch);
      block.weights = kWidens ? widen(block) : panel_.codes + block.first * kPositionBytes;
      for (std::int64_t row = 0; row < band_.rows; row += kTileRows) {
        if (band_.rows - row > kMatrixRows) {
          multiply_tile<2>(block, row, sums + row * kPanelChannels);
        } else {
          multiply_tile<1>(block, row, sums + row * kPanelChannels);
        }
      }
    }
  }

  template <int kHalves>
  [[gnu::always_inline]] void multiply_tile(const Block& block, std::int64_t first_row,
                                            float* sums) {
    const std::int64_t run_size = panel_.slot_size;
    const std::int64_t rows = least(kTileRows, band_.rows - first_row);
    const std::int64_t step = band_.step_positions;
    const std::byte* x = band_.inputs + (first_row * positions_ + block.first * rows) * kInputBytes;
    const std::byte* weights = block.weights;
    const auto add_steps = [&](std::int64_t count) __attribute__((always_inline)) {
      for (; count > 0; count -= step) {
        unit_.template add<kHalves, kOperands>(x, weights);
        if (step * kInputBytes < kMatrixRowBytes) prefetch_inputs(x, rows * step * kInputBytes);
        x += rows * step * kInputBytes;
        weights += step * kPositionBytes;
        prefetch();
      }
    };

    std::int64_t run = block.first / run_size;
    if (run_size > kBlockSize) {
      // Integers must be summed over a whole run before they are rounded to floats.
      RunSums* const total = &run_sums_[kIsInteger ? first_row / kTileRows : 0];
      if (kIsInteger && block.first % run_size != 0) {
        unit_.template load<kHalves>(total);
      } else {
        unit_.template clear<kHalves>();
      }
      add_steps(block.count);
      unit_.template store<kHalves>(total);
      const bool ends_run = (block.first + block.count) % run_size == 0;
      if (!kIsInteger || ends_run) add_scaled<1>(total, run, first_row, rows, sums, ends_run);
      return;
    }
    for (std::int64_t left = block.count / run_size; left > 0;) {
      const std::int64_t runs = left >= kBatchRuns ? kBatchRuns : 1;
      for (std::int64_t i = 0; i < runs; ++i) {
        unit_.template clear<kHalves>();
        add_steps(run_size);
        unit_.template store<kHalves>(&run_sums_[i]);
      }
      if (runs == kBatchRuns) {
        add_scaled<kBatchRuns>(run_sums_, run, first_row, rows, sums);
      } else {
        add_scaled<1>(run_sums_, run, first_row, rows, sums);
      }
      run += runs;
      left -= runs;
    }
  }

  [[gnu::always_inline]] static void prefetch_inputs(const std::byte* x, std::int64_t bytes) {
    for (std::int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(x + kInputsAhead + i);
  }

  // Each step fetches its share of the next panel, and of y, so that memory is busy throughout.
  // The processor would not foresee y, whose rows lie in different pages.
  [[gnu::always_inline]] void prefetch() {
    for (ahead_due_ += ahead_stride_; ahead_due_ > 0; ahead_due_ -= kCacheLine) {
      __builtin_prefetch(ahead_, 0, /*locality=*/2);
      ahead_ += kCacheLine;
    }
    for (outputs_due_ += outputs_; outputs_due_ >= steps_; outputs_due_ -= steps_) {
      for (std::int64_t i = 0; i < band_.outputs.row_bytes; i += kCacheLine) {
        __builtin_prefetch(output_ + i, 0, /*locality=*/2);
      }
      output_ += band_.outputs.stride;
    }
  }

  // The order of the roundings is that of tile_kernels.h, so integer products have the same bits.
  template <int kRuns>
  void add_scaled(RunSums* run_sums, std::int64_t first_run, std::int64_t first_row,
                  std::int64_t rows, float* sums, bool ends_runs = true) const {
    const bool adds_minimums = ends_runs && weights_.minimums != nullptr;
    Floats scales[kRuns][kVectors];
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run) {
      if constexpr (kIsInteger) add_terms(run_sums[run], first_run + run, first_row, rows);
      load_group_floats<Isa>(panel_.scales, panel_.scale_type, panel_.slot_group[first_run + run],
                             0, scales[run]);
    }
    for (std::int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        float* const target = sums + row * kPanelChannels + i * kLanes;
        Floats total;
        __builtin_memcpy(&total, target, sizeof total);
#pragma GCC unroll 4
        for (int run = 0; run < kRuns; ++run) {
          const Words sum = run_sums[run].rows[row][i];
          const Floats value = kIsInteger ? to_floats<Isa>(sum) : __builtin_bit_cast(Floats, sum);
          total = Isa::multiply_add(value, scales[run][i], total);
          if (adds_minimums) total = add_minimums(total, first_run + run, i, first_row, rows, row);
        }
        __builtin_memcpy(target, &total, sizeof total);
      }
    }
  }

  // For a vector of channels, in one of a tile's `rows`.
  [[nodiscard]] Floats add_minimums(Floats total, std::int64_t run, int vector,
                                    std::int64_t first_row, std::int64_t rows,
                                    std::int64_t row) const {
    Floats minimums;
    __builtin_memcpy(&minimums, weights_.minimums + run * kPanelChannels + vector * kLanes,
                     sizeof minimums);
    const float input_sum = band_.input_sums[first_row * panel_.slots + run * rows + row];
    return Isa::multiply_add(Isa::broadcast(input_sum), minimums, total);
  }

  // Adds the terms of integer_product.cpp. Widened nibbles have had their zero points subtracted.
  [[gnu::always_inline]] void add_terms(RunSums& sums, std::int64_t run, std::int64_t first_row,
                                        std::int64_t rows) const {
    const auto add = [&](int vector, Words factors, const std::int32_t* of_rows) {
      for (std::int64_t row = 0; row < rows; ++row) {
        sums.rows[row][vector] += factors * static_cast<std::uint32_t>(of_rows[row]);
      }
    };
    if (kWidens && band_.zero_points == nullptr) return;
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (!kWidens) {
        const bool are_stored = panel_.zero_point_kind == ZeroPoints::kInteger;
        add(i, are_stored ? zero_points(run, i) : Words{} + 1U,
            band_.run_terms + first_row * panel_.slots + run * rows);
      }
      if (band_.zero_points == nullptr) continue;
      Words code_sums;
      __builtin_memcpy(&code_sums, weights_.code_sums + run * kPanelChannels + i * kLanes,
                       sizeof code_sums);
      if (kWidens) code_sums -= zero_points(run, i) * static_cast<std::uint32_t>(panel_.slot_size);
      add(i, -code_sums, band_.zero_points + first_row);
    }
  }

  [[nodiscard]] Words zero_points(std::int64_t run, int vector) const {
    if (panel_.zero_point_kind != ZeroPoints::kInteger) {
      return Words{} + static_cast<std::uint32_t>(panel_.zero_code);
    }
    return load_small_integers<Isa, kWidens ? 4 : 8>(panel_.zero_points, panel_.slot_group[run],
                                                     vector * kLanes);
  }

  // Writes a block's nibbles, less their zero points, as signed bytes or as bfloat16.
  const std::byte* widen(const Block& block) {
    constexpr int kRowsOfWord = 2 * kInputBytes;
    const std::int64_t run_words = least(panel_.slot_size, block.count) / kWordPositions;
    const std::byte* codes = panel_.codes + block.first * kNibbleRowBytes;
    auto* rows = widened_;
    std::int64_t run = block.first / panel_.slot_size;
    for (std::int64_t left = block.count / kWordPositions; left > 0; left -= run_words, ++run) {
      Words zeros[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) zeros[i] = zero_points(run, i);
      for (std::int64_t word = 0; word < run_words; ++word, rows += kRowsOfWord) {
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i, codes += sizeof(Words)) {
          Words nibbles;
          __builtin_memcpy(&nibbles, codes, sizeof nibbles);
#pragma GCC unroll 4
          for (int row = 0; row < kRowsOfWord; ++row) rows[row][i] = decode(nibbles, zeros[i], row);
        }
      }
    }
    return reinterpret_cast<const std::byte*>(widened_);
  }

  // Part number `part` of the eight positions in each word.
  [[nodiscard]] [[gnu::always_inline]] Words decode(Words nibbles, Words zeros, int part) const {
    if constexpr (kIsInteger) {
      // The top bit of each byte keeps it from borrowing from the next.
      constexpr std::uint32_t kTops = 0x80808080U;
      return (((nibbles >> (4 * part) & 0x0F0F0F0FU) | kTops) - zeros * kEachByte) ^ kTops;
    }
    // The pairs are of positions 0 and 2, 1 and 3, 4 and 6, and 5 and 7, as they are in x.
    const Words pair = nibbles >> (part / 2 * 4 + part % 2 * 8);
    const auto bits = [&](Words codes) {
      return __builtin_bit_cast(Words, panel_.values != nullptr ? Isa::look_up(panel_.values, codes)
                                                                : to_floats<Isa>(codes - zeros));
    };
    return bits(pair & 0xFU) >> 16 | bits(pair >> 16 & 0xFU);
  }

  const RunPanel weights_;
  const PanelBlock& panel_;
  const TiledBand band_;
  const std::int64_t positions_;
  Unit unit_;
  const std::byte* ahead_;
  const std::byte* output_;
  const std::int64_t outputs_;  // The rows of y to prefetch.
  std::int64_t outputs_due_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t ahead_stride_ = 0;
  std::int64_t ahead_due_ = 0;
  // For each run of a batch or, if runs are longer than a block, for each tile.
  RunSums run_sums_[kBandTiles];
  alignas(
      kCacheLine) Words widened_[kWidens ? kBlockBytes / kWordBytes / kPanelChannels : 1][kVectors];
};

template <typename Isa, typename Unit>
constexpr MatrixKernels matrix_kernels_of(std::int64_t least_nibble_rows, std::int64_t least_rows) {
  return {MatrixKernel<Isa, Unit, 4, 1>::table(),
          MatrixKernel<Isa, Unit, 8, 1>::table(),
          {MatrixKernel<Isa, Unit, 4, 2>::table(), MatrixKernel<Isa, Unit, 16, 2>::table()},
          least_nibble_rows,
          least_rows};
}

}  // namespace needlefish::cpu
