// Turns what a panel holds compactly into what the other kernels read: the codes of a 2:4 weight,
// narrow codes, the indices of a table, and two-level scales.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/isa/groups.h"
#include "cpu/isa/quads.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

using Bytes [[gnu::vector_size(16)]] = std::uint8_t;

template <typename Isa>
class ExpansionOf {
 public:
  static constexpr ExpansionKernels table() {
    return {bundles_to_words, bundles_to_bytes, widen, look_up, groups_to_floats};
  }

 private:
  using Words = typename Isa::Words;

  static constexpr std::int64_t kLanes = sizeof(Words) / kWordBytes;

  template <typename Vector>
  static Vector load(const std::byte* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  static void store(void* target, auto vector) { __builtin_memcpy(target, &vector, sizeof vector); }

  // The tile kernels have brought the codes as far as the second-level cache.
  static void prefetch_row(const std::byte* row) {
#pragma GCC unroll 2
    for (std::int64_t line = 0; line < kWordRowBytes; line += kCacheLine) {
      __builtin_prefetch(row + kStreamAhead + line);
    }
  }

  static void widen(const PanelBlock& block, std::byte* dense) {
    const std::int64_t cycles = (block.slots * block.slot_size + kCycleCodes - 1) / kCycleCodes;
    if (block.code_bits == 2) return widen_cycles<2>(block.codes, cycles, dense);
    if (block.code_bits == 3) return widen_cycles<3>(block.codes, cycles, dense);
    if (block.code_bits == 5) return widen_cycles<5>(block.codes, cycles, dense);
    widen_cycles<6>(block.codes, cycles, dense);
  }

  template <int kBits>
  static void widen_cycles(const std::byte* __restrict codes, std::int64_t cycles,
                           std::byte* __restrict dense) {
    constexpr int kDenseRows = kBits < 4 ? 4 : 8;
    constexpr int kWindowBits = 8 / kDenseRows * kBits;
    constexpr std::uint32_t kMask = ((1U << kBits) - 1) * kEachByte;
    for (; cycles > 0; --cycles) {
#pragma GCC unroll 8
      for (int row = 0; row < kBits; ++row) {
        prefetch_row(codes + row * kWordRowBytes);
      }
      for (std::int64_t offset = 0; offset < kWordRowBytes; offset += sizeof(Words)) {
#pragma GCC unroll 8
        for (int row = 0; row < kDenseRows; ++row) {
          const Words window = load_window<Isa>(codes + offset, row * kWindowBits, kWindowBits);
          Words words = window & kMask;
          if constexpr (kBits < 4) words |= window << (4 - kBits) & kMask << 4;
          store(dense + row * kWordRowBytes + offset, words);
        }
      }
      codes += kBits * kWordRowBytes;
      dense += kDenseRows * kWordRowBytes;
    }
  }

  static void look_up(const PanelBlock& block, std::byte* __restrict dense) {
    const ByteTable<Isa> table(block.values);
    const std::byte* codes = block.codes;
    for (std::int64_t left = block.slots * block.slot_size; left > 0; left -= kWordPositions) {
      prefetch_row(codes);
      for (std::int64_t offset = 0; offset < kWordRowBytes; offset += sizeof(Words)) {
        const auto nibbles = load<Words>(codes + offset);
        store(dense + offset, table.look_up(nibbles & 0xF * kEachByte));
        store(dense + kWordRowBytes + offset, table.look_up(nibbles >> 4 & 0xF * kEachByte));
      }
      codes += kWordRowBytes;
      dense += 2 * kWordRowBytes;
    }
  }

  static void groups_to_floats(const PanelBlock& given, const std::byte* array, float* floats) {
    const PanelBlock block = given;  // A copy that no store can alias.
    for (std::int64_t slot = 0; slot < block.slots; ++slot) {
      typename Isa::Floats vectors[1][kPanelChannels / kLanes];
      load_groups<Isa>(block, {array}, block.slot_group[slot], 0, vectors);
#pragma GCC unroll 8
      for (int i = 0; i < kPanelChannels / kLanes; ++i) {
        store(floats + slot * kPanelChannels + i * kLanes, vectors[0][i]);
      }
    }
  }

  static void bundles_to_words(const PanelBlock& block, std::byte* dense) {
    if (block.code_bits == 4) return to_words<4, /*kIsNarrow=*/false>(block, dense);
    if (block.code_bits == 8) return to_words<8, /*kIsNarrow=*/false>(block, dense);
    if (block.code_bits < 4) return to_words<4, /*kIsNarrow=*/true>(block, dense);
    to_words<8, /*kIsNarrow=*/true>(block, dense);
  }

  // A vector of channels in one bundle.
  struct Bundle {
    Words kept[2];  // Unless they are stored as nibbles, each code is in a byte.
    Words metadata;
  };

  template <int kBits>
  static Bundle load_bundle(const std::byte* codes, std::int64_t bundle, std::int64_t channel) {
    constexpr std::int64_t kKeptBytes = kBits / 4 * kWordRowBytes;
    const std::byte* const source = codes + bundle * (kKeptBytes + kBundleMetadataBytes);
    const std::byte* const kept = source + channel * kWordBytes;
    return {{load<Words>(kept), load<Words>(kept + kKeptBytes - kWordRowBytes)},
            Isa::load_uint16(source + kKeptBytes + channel * 2)};
  }

  static Bundle load_narrow_bundle(const std::byte* codes, int bits, std::uint64_t bundle,
                                   std::int64_t channel) {
    const std::int64_t kept_bytes = bits * kWordRowBytes;
    const std::byte* const cycle =
        codes + bundle / kCycleBundles * (kept_bytes + kCycleBundles * kBundleMetadataBytes);
    const std::uint64_t index = bundle % kCycleBundles;
    const auto quad = [&](std::uint64_t number) {
      return load_window<Isa>(cycle + channel * kWordBytes, number * bits, bits) &
             ((1U << bits) - 1) * kEachByte;
    };
    return {{quad(2 * index), quad(2 * index + 1)},
            Isa::load_uint16(cycle + kept_bytes + index * kBundleMetadataBytes + channel * 2)};
  }

  // A quad is a word's four bytes, or their low or high nibbles. The word starts with the zero code
  // in every field, so an exclusive-or with (code ^ zero) puts a code in its place without a mask.
  template <int kBits, bool kIsNarrow>
  static void to_words(const PanelBlock& given, std::byte* dense) {
    constexpr int kWordQuads = 8 / kBits;
    constexpr int kKeptBits = kIsNarrow ? 8 : kBits;
    constexpr std::int64_t kDenseBytes = kBundlePositions * kPanelChannels * kBits / 8;
    const PanelBlock block = given;  // A copy that no store can alias.
    const std::int64_t bundles = block.slot_size / kBundlePositions;
    for (std::int64_t slot = 0; slot < block.slots; ++slot) {
      for (std::int64_t channel = 0; channel < kPanelChannels; channel += kLanes) {
        const Words zeros = block.zero_point_kind == ZeroPoints::kNone
                                ? Words{} + static_cast<std::uint32_t>(block.zero_code)
                                : load_small_integers<Isa, kBits>(block.zero_points,
                                                                  block.slot_group[slot], channel);
        const Words all_zero = zeros * (kBits == 4 ? 0x11 * kEachByte : kEachByte);
        for (std::int64_t bundle = slot * bundles; bundle < (slot + 1) * bundles; ++bundle) {
          const auto [kept, metadata] =
              kIsNarrow ? load_narrow_bundle(block.codes, block.code_bits, bundle, channel)
                        : load_bundle<kBits>(block.codes, bundle, channel);
          Words word = all_zero;
#pragma GCC unroll 8
          for (int i = 0; i < kBundlePositions / 2; ++i) {
            const Words changes = kept[i * kKeptBits / 32] ^ all_zero;
            const int quad = i / 2;
            const Words code = (changes >> (i * kKeptBits % 32) & ((1U << kBits) - 1))
                               << (quad % kWordQuads * kBits);
            word ^= code << ((metadata >> (2 * i) & 3) * 8);
            if ((i + 1) % (2 * kWordQuads) != 0) continue;
            std::byte* const row = dense + bundle * kDenseBytes + quad / kWordQuads * kWordRowBytes;
            store(row + channel * kWordBytes, word);
            word = all_zero;
          }
        }
      }
    }
  }

  static void bundles_to_bytes(const PanelBlock& block, std::byte* dense) {
    constexpr std::int64_t kKeptBytes = kBundlePositions / 2 * kPanelChannels;
    const std::int64_t bundles = block.slot_size / kBundlePositions;
    for (std::int64_t slot = 0; slot < block.slots; ++slot) {
      for (std::int64_t channel = 0; channel < kPanelChannels; channel += sizeof(Bytes)) {
        const Bytes zeros = block.zero_point_kind == ZeroPoints::kNone
                                ? Bytes{} + static_cast<std::uint8_t>(block.zero_code)
                                : load<Bytes>(block.zero_points +
                                              block.slot_group[slot] * kPanelChannels + channel);
        for (std::int64_t bundle = slot * bundles; bundle < (slot + 1) * bundles; ++bundle) {
          const std::byte* const source =
              block.codes + bundle * (kKeptBytes + kBundleMetadataBytes) + channel;
#pragma GCC unroll 16
          for (int position = 0; position < kBundlePositions; ++position) {
            const int quad = position / 4;
            const auto metadata = load<Bytes>(source + kKeptBytes + quad / 2 * kPanelChannels);
            Bytes codes = zeros;
            for (int i = 0; i < 2; ++i) {
              const int shift = quad % 2 * 4 + 2 * i;
              const auto mask = static_cast<std::uint8_t>(3 << shift);
              const auto wanted = static_cast<std::uint8_t>(position % 4 << shift);
              const auto is_here = (metadata & mask) == wanted;
              codes = is_here ? load<Bytes>(source + (2 * quad + i) * kPanelChannels) : codes;
            }
            __builtin_memcpy(
                dense + (bundle * kBundlePositions + position) * kPanelChannels + channel, &codes,
                sizeof codes);
          }
        }
      }
    }
  }
};

}  // namespace needlefish::cpu
