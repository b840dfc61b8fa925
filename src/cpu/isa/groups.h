// A group's scales and zero points, for one vector of channels. float_kernels.h describes `Isa`.
#pragma once

#include <cstdint>

#include "cpu/panel.h"

namespace needlefish::cpu {

// From [G][kPanelChannels] of the scale type.
template <typename Isa>
[[gnu::always_inline]] inline typename Isa::Floats load_group_floats(const std::byte* array,
                                                                     ScaleType type,
                                                                     std::int64_t group,
                                                                     std::int64_t channel) {
  using Floats = typename Isa::Floats;
  const std::int64_t index = group * kPanelChannels + channel;
  switch (type) {
    case ScaleType::kFloat16:
      return Isa::load_float16(array + 2 * index);
    case ScaleType::kBFloat16:
      return __builtin_bit_cast(Floats, Isa::load_uint16(array + 2 * index) << 16);
    case ScaleType::kFloat8E4M3:
      return Isa::load_e4m3(array + index);
    case ScaleType::kFloat8E8M0: {
      const typename Isa::Words exponents = Isa::load_uint8(array + index) << 23;
      constexpr std::uint32_t kLeast = __builtin_bit_cast(std::uint32_t, 0x1p-127F);
      return __builtin_bit_cast(Floats, exponents == 0U ? kLeast : exponents);
    }
    case ScaleType::kFloat32:
      break;
  }
  Floats values;
  __builtin_memcpy(&values, array + 4 * index, sizeof values);
  return values;
}

template <typename Isa, int kStoredBits>
typename Isa::Words load_integer_zero_points(const std::byte* array, std::int64_t group,
                                             std::int64_t channel) {
  constexpr std::int64_t kGroupBytes = kPanelChannels * kStoredBits / 8;
  const typename Isa::Words bytes =
      Isa::load_uint8(array + group * kGroupBytes + channel % kGroupBytes);
  if constexpr (kStoredBits == 8) return bytes;
  return channel < kNibbleRowBytes ? bytes & 0xFU : bytes >> 4;
}

// Reads the words as signed, which every instruction set converts in one step.
template <typename Isa>
typename Isa::Floats to_floats(typename Isa::Words words) {
  using Integers = decltype(words < 0U);
  return __builtin_convertvector(__builtin_bit_cast(Integers, words), typename Isa::Floats);
}

}  // namespace needlefish::cpu
