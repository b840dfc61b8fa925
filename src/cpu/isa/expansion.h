// Turns the codes of a 2:4 weight into those that a dense one would have, for the other kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/isa/groups.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

using Bytes [[gnu::vector_size(16)]] = std::uint8_t;

template <typename Isa>
class ExpansionOf {
 public:
  static constexpr ExpansionKernels table() { return {to_words<4>, to_words<8>, to_bytes}; }

 private:
  using Words = typename Isa::Words;

  static constexpr std::int64_t kLanes = sizeof(Words) / kWordBytes;
  static constexpr std::int64_t kRowOfWords = kPanelChannels * kWordBytes;

  template <typename Vector>
  static Vector load(const std::byte* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  // A quad is a word's four bytes, or their low or high nibbles. The word starts with the zero code
  // in every field, so an exclusive-or with (code ^ zero) puts a code in its place without a mask.
  template <int kBits>
  static void to_words(const PanelBlock& block, std::byte* dense) {
    constexpr int kWordQuads = 8 / kBits;
    constexpr std::int64_t kKeptBytes = kBits / 4 * kRowOfWords;
    const std::int64_t bundles = block.slot_size / kBundlePositions;
    for (std::int64_t slot = 0; slot < block.slots; ++slot) {
      for (std::int64_t channel = 0; channel < kPanelChannels; channel += kLanes) {
        const Words zeros = block.zero_point_kind == ZeroPoints::kNone
                                ? Words{} + static_cast<std::uint32_t>(block.zero_code)
                                : load_integer_zero_points<Isa, kBits>(
                                      block.zero_points, block.slot_group[slot], channel);
        const Words all_zero = zeros * (kBits == 4 ? 0x11111111U : 0x01010101U);
        for (std::int64_t bundle = slot * bundles; bundle < (slot + 1) * bundles; ++bundle) {
          const std::byte* const source =
              block.codes + bundle * (kKeptBytes + kBundleMetadataBytes);
          const Words metadata = Isa::load_uint16(source + kKeptBytes + channel * 2);
          Words word = all_zero;
#pragma GCC unroll 8
          for (int i = 0; i < kBundlePositions / 2; ++i) {
            const auto kept =
                load<Words>(source + i * kBits / 32 * kRowOfWords + channel * kWordBytes) ^
                all_zero;
            const int quad = i / 2;
            const Words code = (kept >> (i * kBits % 32) & ((1U << kBits) - 1))
                               << (quad % kWordQuads * kBits);
            word ^= code << ((metadata >> (2 * i) & 3) * 8);
            if ((i + 1) % (2 * kWordQuads) != 0) continue;
            std::byte* const row =
                dense + bundle * 2 * kKeptBytes + quad / kWordQuads * kRowOfWords;
            __builtin_memcpy(row + channel * kWordBytes, &word, sizeof word);
            word = all_zero;
          }
        }
      }
    }
  }

  static void to_bytes(const PanelBlock& block, std::byte* dense) {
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
