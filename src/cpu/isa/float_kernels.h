// The float micro-kernels, written once over an instruction set's primitives. An `Isa` provides:
//
//   Floats, Words          compiler vectors of float and uint32, with their operators
//   kCodeRows, kFloatRows  the rows of a tile that its registers hold, in each kind of product
//   broadcast, multiply_add, load_uint8, load_uint16, load_float16, load_e4m3
//   look_up                a table's float for each word's low nibble, whatever lies above it
//   widen_e2m1             the same for FP4's table, if it has a faster way
//   look_up_bytes          a table's byte for each byte, which is under 16
//
// Each set is compiled with its own flags. A function that it shared with other files, even
// std::min, could be the copy that the linker keeps for every processor. So all code here depends
// on `Isa`, which has internal linkage, and uses builtins and plain arrays.
#pragma once

#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/isa/decoders.h"
#include "cpu/isa/expansion.h"
#include "cpu/isa/inline.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

template <typename Isa>
class FloatKernelsOf {
 public:
  static constexpr FloatKernels table(const RowKernels& rows) {
    return {.quantized = decoders_by_element(),
            .float32 = unquantized_kernels_of<Float32Decoder<Isa>>(),
            .float16 = unquantized_kernels_of<Float16Decoder<Isa>>(),
            .bfloat16 = unquantized_kernels_of<Bfloat16Decoder<Isa>>(),
            .expansion = ExpansionOf<Isa>::table(),
            .multiply_floats = multiply_floats,
            .most_rows_for_codes = Isa::kCodeRows,
            .tile_rows = Isa::kFloatRows,
            .rows = &rows};
  }

 private:
  using Floats = typename Isa::Floats;

  // A tile of sums is some rows of x by a strip of channels, which is two vectors wide. Decoded
  // weights are [strips][kBlockPositions][kStripChannels].
  static constexpr std::int64_t kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kVectors = 2;
  static constexpr std::int64_t kStripChannels = kVectors * kLanes;
  static_assert(kPanelChannels % kStripChannels == 0);
  static constexpr int kPanelVectors = kPanelChannels / kLanes;
  // Sixteen vectors of sums at most. To spill a few costs less than to wait for memory.
  static constexpr int kRowPanels = 16 / kPanelVectors;
  static_assert(kRowPanels <= kMostStreams);

  template <typename Decoder>
  static constexpr DecoderKernels kernels_of() {
    return {multiply_codes<Isa::kCodeRows, Decoder>, decode<Decoder>, kMostStreams / 2};
  }

  template <typename Decoder>
  static constexpr DecoderKernels unquantized_kernels_of() {
    return {multiply_unquantized<Isa::kCodeRows, 1, Decoder>, decode<Decoder>, kRowPanels};
  }

  template <int kMostBits>
  static constexpr ElementKernels integer_kernels() {
    return {kernels_of<IntegerDecoder<Isa, kMostBits, /*kFloatZeroPoints=*/false>>(),
            kernels_of<IntegerDecoder<Isa, kMostBits, /*kFloatZeroPoints=*/true>>()};
  }

  static constexpr ElementKernels decoders_of(WeightElement element) {
    switch (element) {
      case WeightElement::kInt2:
      case WeightElement::kInt3:
        return integer_kernels<3>();
      case WeightElement::kInt4:
        return integer_kernels<4>();
      case WeightElement::kInt5:
      case WeightElement::kInt6:
        return integer_kernels<8>();  // The bytes that 2:4 weights expand to are the widest.
      case WeightElement::kInt8:
        return {kernels_of<Int8Decoder<Isa, /*kFloatZeroPoints=*/false>>(),
                kernels_of<Int8Decoder<Isa, /*kFloatZeroPoints=*/true>>()};
      case WeightElement::kFp8:
        return {kernels_of<Fp8Decoder<Isa>>()};
      case WeightElement::kFp4:
        return {kernels_of<Fp4Decoder<Isa>>()};
      case WeightElement::kNf4:
      case WeightElement::kIq4:
      case WeightElement::kBnbFp4:
        return {kernels_of<TableDecoder<Isa>>()};
      case WeightElement::kFloat:
        break;
    }
    return {};
  }

  static constexpr auto decoders_by_element() {
    decltype(FloatKernels::quantized) decoders{};
    for (std::size_t i = 0; i < decoders.size(); ++i) decoders[i] = decoders_of(kWeightElements[i]);
    return decoders;
  }

  static Floats load(const float* source) {
    Floats values;
    __builtin_memcpy(&values, source, sizeof values);
    return values;
  }

  static void store(float* target, Floats values) {
    __builtin_memcpy(target, &values, sizeof values);
  }

  // Sums a slot's codes unscaled, so that the scale costs one operation a slot.
  template <int kRows, typename Decoder>
  NEEDLEFISH_KERNEL_INLINE static void multiply_slot(Decoder& decoder, std::int64_t positions,
                                                     const float* x, float* sums) {
    // Few rows need several chains of sums to hide the latency of multiply-adds.
    constexpr int kChains = kRows == 1 ? 4 : (kRows < 7 ? 2 : 1);
    Floats chains[kRows][kChains] = {};
    for (const float* const end = x + positions; x < end; x += kWordPositions) {
      decoder.advance();
      decoder.prefetch();
#pragma GCC unroll 8
      for (int position = 0; position < kWordPositions; ++position) {
        const Floats steps = decoder.steps(position);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          Floats& chain = chains[row][position % kChains];
          chain =
              Isa::multiply_add(steps, Isa::broadcast(x[row * kBlockPositions + position]), chain);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      for (int chain = 1; chain < kChains; ++chain) chains[row][0] += chains[row][chain];
      float* const target = sums + row * kPanelChannels;
      store(target, Isa::multiply_add(chains[row][0], decoder.scales(), load(target)));
    }
  }

  template <int kRows, typename Decoder>
  static void multiply_codes(const PanelBlock& first, Panels panels, const float* x,
                             std::int64_t rows, float* sums) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_codes<kRows - 1, Decoder>(first, panels, x, rows, sums);
    }
    PanelBlock block = first;
    for (std::int64_t panel = 0; panel < panels.count; ++panel) {
      for (std::int64_t slot = 0; slot < block.slots; ++slot) {
        for (std::int64_t channel = 0; channel < kPanelChannels; channel += kLanes) {
          Decoder decoder(block, slot, channel);
          multiply_slot<kRows>(decoder, block.slot_size, x + slot * block.slot_size,
                               sums + channel);
        }
      }
      block.codes += panels.stride;
      block.scales += panels.stride;
      block.zero_points += panels.stride;
      sums += kRows * kPanelChannels;
    }
  }

  // With no scales to hold, the registers take whole panels, which are then read in order.
  template <int kRows, int kPanels, typename Decoder>
  static void multiply_unquantized(const PanelBlock& block, Panels panels, const float* x,
                                   std::int64_t rows, float* sums) {
    if constexpr (kRows > 1) {
      if (rows < kRows)
        return multiply_unquantized<kRows - 1, 1, Decoder>(block, panels, x, rows, sums);
    } else if constexpr (kPanels < kRowPanels) {
      if (panels.count > 1)
        return multiply_unquantized<1, kRowPanels, Decoder>(block, panels, x, rows, sums);
    }
    constexpr int kSums = kPanels * kRows * kPanelVectors;
    Floats tile[kSums] = {};
    const std::byte* codes = block.codes;
    for (const float* const end = x + block.slots * block.slot_size; x < end; x += 2) {
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        const std::byte* const pair = codes + panel * panels.stride;
#pragma GCC unroll 4
        for (int line = 0; line < 2 * Decoder::kPositionBytes; line += kCacheLine) {
          __builtin_prefetch(pair + kStreamAhead + line, 0, /*locality=*/2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kPanelVectors; ++i) {
          const int position = i / kPanelVectors;
          const Floats weights = Decoder::load(pair, position, i % kPanelVectors * kLanes);
#pragma GCC unroll 8
          for (int row = 0; row < kRows; ++row) {
            Floats& sum = tile[(panel * kRows + row) * kPanelVectors + i % kPanelVectors];
            sum = Isa::multiply_add(weights, Isa::broadcast(x[row * kBlockPositions + position]),
                                    sum);
          }
        }
      }
      codes += 2 * Decoder::kPositionBytes;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) store(sums + i * kLanes, load(sums + i * kLanes) + tile[i]);
  }

  static std::int64_t decoded_index(std::int64_t position, std::int64_t channel) {
    const std::int64_t within_strip = channel % kStripChannels;
    return (channel - within_strip) * kBlockPositions + position * kStripChannels + within_strip;
  }

  template <typename Decoder>
  static void decode_slot(Decoder& decoder, std::int64_t positions, float* weights) {
    for (std::int64_t first = 0; first < positions; first += kWordPositions) {
      decoder.advance();
#pragma GCC unroll 8
      for (int position = 0; position < kWordPositions; ++position) {
        store(weights + (first + position) * kStripChannels,
              decoder.steps(position) * decoder.scales());
      }
    }
  }

  template <typename Decoder>
  static void decode(const PanelBlock& block, float* weights) {
    for (std::int64_t slot = 0; slot < block.slots; ++slot) {
      for (std::int64_t channel = 0; channel < kPanelChannels; channel += kLanes) {
        Decoder decoder(block, slot, channel);
        decode_slot(decoder, block.slot_size,
                    weights + decoded_index(slot * block.slot_size, channel));
      }
    }
  }

  // Takes the first kRows rows, or all if there are fewer.
  template <int kRows>
  static void multiply_tile(const float* strip, std::int64_t positions, const float* x,
                            std::int64_t rows, float* sums) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_tile<kRows - 1>(strip, positions, x, rows, sums);
    }
    Floats tile[kRows][kVectors] = {};
    for (const float* const end = x + positions; x < end; ++x, strip += kStripChannels) {
      const Floats weights[kVectors] = {load(strip), load(strip + kLanes)};
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const Floats input = Isa::broadcast(x[row * kBlockPositions]);
        tile[row][0] = Isa::multiply_add(weights[0], input, tile[row][0]);
        tile[row][1] = Isa::multiply_add(weights[1], input, tile[row][1]);
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      float* const target = sums + row * kPanelChannels;
      store(target, load(target) + tile[row][0]);
      store(target + kLanes, load(target + kLanes) + tile[row][1]);
    }
  }

  static void multiply_floats(const float* weights, std::int64_t positions, const float* x,
                              std::int64_t rows, float* sums, const std::byte* ahead,
                              std::int64_t ahead_bytes) {
    const std::int64_t tiles = (rows + Isa::kFloatRows - 1) / Isa::kFloatRows;
    const std::int64_t lines = (ahead_bytes / kCacheLine + tiles - 1) / tiles;
    for (std::int64_t row = 0; row < rows; row += Isa::kFloatRows) {
      for (std::int64_t line = 0; line < lines; ++line, ahead += kCacheLine) {
        __builtin_prefetch(ahead, 0, /*locality=*/2);
      }
      for (std::int64_t channel = 0; channel < kPanelChannels; channel += kStripChannels) {
        multiply_tile<Isa::kFloatRows>(weights + channel * kBlockPositions, positions,
                                       x + row * kBlockPositions, rows - row,
                                       sums + row * kPanelChannels + channel);
      }
    }
  }
};

}  // namespace needlefish::cpu
