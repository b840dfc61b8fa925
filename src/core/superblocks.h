// Two-level scales. Within a superblock, a row's scales are small whole multiples of one float16,
// and its minimums are multiples of another. The portable form holds the products, which float32
// does exactly, and packing finds their factors again.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "needlefish/scheme.h"

namespace needlefish {

inline constexpr std::int32_t kSuperblockColumns = 256;
inline constexpr std::int32_t kMostSuperblockGroups = 16;

constexpr bool has_superblocks(const Scheme& scheme) { return scheme.multiplier_bits != 0; }

constexpr int superblock_groups(const Scheme& scheme) {
  return kSuperblockColumns / scheme.group_size;
}

// Multipliers of 4 bits are unsigned, and those of 8 are signed.
constexpr int lowest_multiplier(int bits) { return bits == 4 ? 0 : -128; }
constexpr int highest_multiplier(int bits) { return bits == 4 ? 15 : 127; }

struct Superblock {
  // A product of zero is +0, whatever the factor's sign.
  [[nodiscard]] float product(int group) const {
    return factor * static_cast<float>(multipliers[group]) + 0.0F;
  }

  float factor = 0;  // It is a float16's value.
  std::array<std::int8_t, kMostSuperblockGroups> multipliers{};
};

// Finds a factor and multipliers that give one superblock's finite scales or minimums exactly.
// Every superblock of a valid weight has some.
std::optional<Superblock> factor_superblock(std::span<const float> products, int multiplier_bits);

}  // namespace needlefish
