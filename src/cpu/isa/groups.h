// A group's scales and zero points, for one vector of channels. float_kernels.h describes `Isa`.
#pragma once

#include <cstdint>

#include "core/superblocks.h"
#include "cpu/isa/inline.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// From [G][kPanelChannels] of the scale type: neighbouring vectors, from `channel` on.
template <typename Isa, int kVectors>
NEEDLEFISH_KERNEL_INLINE void load_group_floats(const std::byte* array, ScaleType type,
                                                std::int64_t group, std::int64_t channel,
                                                typename Isa::Floats (&vectors)[kVectors]) {
  using Floats = typename Isa::Floats;
  constexpr std::int64_t kLanes = sizeof(Floats) / sizeof(float);
  const auto load_each = [&](int size, auto load) __attribute__((always_inline)) {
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

// The scales, float zero points or minimums of a panel, and the distance to the next panel's.
struct GroupArrays {
  const std::byte* first;
  std::int64_t stride = 0;
};

// As load_group_floats, for several panels, and with one level of scales or two.
template <typename Isa, int kPanels, int kVectors>
NEEDLEFISH_KERNEL_INLINE void load_groups(const PanelBlock& block, GroupArrays arrays,
                                          std::int64_t group, std::int64_t channel,
                                          typename Isa::Floats (&vectors)[kPanels][kVectors]) {
  if (block.multiplier_bits == 0) {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      load_group_floats<Isa>(arrays.first + panel * arrays.stride, block.scale_type, group, channel,
                             vectors[panel]);
    }
    return;
  }
  // Each product of a factor and a multiplier is exact.
  const auto multiply = [&]<int kBits>() __attribute__((always_inline)) {
    constexpr std::int64_t kLanes = sizeof(typename Isa::Words) / kWordBytes;
    constexpr std::int64_t kRowBytes = kPanelChannels * kBits / 8;
    constexpr auto kLowest = static_cast<std::uint32_t>(lowest_multiplier(kBits));
    const std::int64_t superblock = group >> block.superblock_shift;
    const std::int64_t factors =
        superblock * (kFactorRowBytes + (kRowBytes << block.superblock_shift));
    // Without the factors up to here, the multipliers would be one array.
    const std::int64_t rows = (superblock + 1) * kFactorRowBytes;
#pragma GCC unroll 16
    for (int i = 0; i < kPanels * kVectors; ++i) {
      const std::byte* const array = arrays.first + i / kVectors * arrays.stride;
      const std::int64_t first = channel + i % kVectors * kLanes;
      vectors[i / kVectors][i % kVectors] =
          to_floats<Isa>(load_small_integers<Isa, kBits>(array + rows, group, first) + kLowest) *
          Isa::load_float16(array + factors + 2 * first);
    }
  };
  if (block.multiplier_bits == 4) return multiply.template operator()<4>();
  multiply.template operator()<8>();
}

}  // namespace needlefish::cpu
