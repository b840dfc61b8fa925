// A group's scales and zero points, for one vector of channels. float_kernels.h describes `Isa`.
#pragma once

#include <cstdint>

#include "core/superblocks.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// From [G][kPanelChannels] of the scale type: neighbouring vectors, from `channel` on.
template <typename Isa, int kVectors>
[[gnu::always_inline]] inline void load_group_floats(const std::byte* array, ScaleType type,
                                                     std::int64_t group, std::int64_t channel,
                                                     typename Isa::Floats (&vectors)[kVectors]) {
  using Floats = typename Isa::Floats;
  constexpr std::int64_t kLanes = sizeof(Floats) / sizeof(float);
  const auto load_each = [&](int size, auto load) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = load(array + (group * kPanelChannels + channel + i * kLanes) * size);
    }
  };
  switch (type) {
    case ScaleType::kFloat16:
      return load_each(2, [](const std::byte* source) { return Isa::load_float16(source); });
    case ScaleType::kBFloat16:
      return load_each(2, [](const std::byte* source) {
        return __builtin_bit_cast(Floats, Isa::load_uint16(source) << 16);
      });
    case ScaleType::kFloat8E4M3:
      return load_each(1, [](const std::byte* source) { return Isa::load_e4m3(source); });
    case ScaleType::kFloat8E8M0:
      return load_each(1, [](const std::byte* source) {
        const typename Isa::Words exponents = Isa::load_uint8(source) << 23;
        constexpr std::uint32_t kLeast = __builtin_bit_cast(std::uint32_t, 0x1p-127F);
        return __builtin_bit_cast(Floats, exponents == 0U ? kLeast : exponents);
      });
    case ScaleType::kFloat32:
      break;
  }
  load_each(4, [](const std::byte* source) {
    Floats values;
    __builtin_memcpy(&values, source, sizeof values);
    return values;
  });
}

// Zero points or multipliers, as panel.h lays them out.
template <typename Isa, int kBits>
typename Isa::Words load_small_integers(const std::byte* array, std::int64_t group,
                                        std::int64_t channel) {
  constexpr std::int64_t kGroupBytes = kBits <= 4 ? kNibbleRowBytes : kPanelChannels;
  const typename Isa::Words bytes =
      Isa::load_uint8(array + group * kGroupBytes + channel % kGroupBytes);
  if constexpr (kBits > 4) return bytes;
  return channel < kNibbleRowBytes ? bytes & 0xFU : bytes >> 4;
}

// Reads the words as signed, which every instruction set converts in one step.
template <typename Isa>
typename Isa::Floats to_floats(typename Isa::Words words) {
  using Integers = decltype(words < 0U);
  return __builtin_convertvector(__builtin_bit_cast(Integers, words), typename Isa::Floats);
}

// From a block's scales or minimums, which have two levels. Each product is exact.
template <typename Isa>
[[gnu::always_inline]] inline typename Isa::Floats load_multiples(const PanelBlock& block,
                                                                  const std::byte* array,
                                                                  std::int64_t group,
                                                                  std::int64_t channel) {
  const std::int64_t superblock = group >> block.superblock_shift;
  const std::int64_t row_bytes = kPanelChannels / 8 * block.multiplier_bits;
  const std::byte* const factors =
      array + superblock * (kFactorRowBytes + (row_bytes << block.superblock_shift));
  // Without the factors up to here, the multipliers would be one array.
  const std::byte* const rows = array + (superblock + 1) * kFactorRowBytes;
  constexpr auto kLowest = static_cast<std::uint32_t>(lowest_multiplier(8));
  const typename Isa::Words multipliers =
      block.multiplier_bits == 4 ? load_small_integers<Isa, 4>(rows, group, channel)
                                 : load_small_integers<Isa, 8>(rows, group, channel) + kLowest;
  return to_floats<Isa>(multipliers) * Isa::load_float16(factors + 2 * channel);
}

// From a block's scales, float zero points or minimums, which have one level or two.
template <typename Isa>
[[gnu::always_inline]] inline typename Isa::Floats load_group(const PanelBlock& block,
                                                              const std::byte* array,
                                                              std::int64_t group,
                                                              std::int64_t channel) {
  if (block.multiplier_bits != 0) return load_multiples<Isa>(block, array, group, channel);
  typename Isa::Floats values[1];
  load_group_floats<Isa>(array, block.scale_type, group, channel, values);
  return values[0];
}

}  // namespace needlefish::cpu
