#include "core/superblocks.h"

#include <algorithm>
#include <array>

#include "core/float_bits.h"
#include "core/grids.h"

namespace needlefish {
namespace {

// Quantisers give a superblock's largest product the last multiplier that their format has.
constexpr std::array kUsualMultipliers{128, 63, 32};

// The superblock whose factor is `largest / multiplier`, if there is one.
std::optional<Superblock> factor_with(int multiplier, float largest,
                                      std::span<const float> products, int bits) {
  const float factor = round_to(FloatType::kFloat16, largest / static_cast<float>(multiplier));
  if (factor * static_cast<float>(multiplier) != largest) return std::nullopt;
  const int lowest = lowest_multiplier(bits);
  const int highest = highest_multiplier(bits);
  std::array<int, kMostSuperblockGroups> multipliers{};
  int misses = 0;  // With no early exit the loop vectorises.
  for (std::size_t group = 0; group < products.size(); ++group) {
    const int own = multipliers[group] = static_cast<int>(products[group] / factor);
    misses |= static_cast<int>(static_cast<float>(own) * factor != products[group]) |
              static_cast<int>(own < lowest) | static_cast<int>(own > highest);
  }
  if (misses != 0) return std::nullopt;
  Superblock block{.factor = factor};
  std::ranges::copy(multipliers, block.multipliers.begin());
  return block;
}

}  // namespace

std::optional<Superblock> factor_superblock(std::span<const float> products, int multiplier_bits) {
  const auto [low, high] = find_extent(products);
  const float largest = -low > high ? low : high;
  if (largest == 0) return Superblock{};
  // The factor's sign is free, so the largest product can lie on the longer side of the range.
  const int lowest = lowest_multiplier(multiplier_bits);
  const int sign = lowest < 0 ? -1 : 1;
  const int longest = std::max(-lowest, highest_multiplier(multiplier_bits));
  const auto attempt = [&](int size) {
    return factor_with(sign * size, largest, products, multiplier_bits);
  };
  for (const int size : kUsualMultipliers) {
    if (auto block = size <= longest ? attempt(size) : std::nullopt) return block;
  }
  for (int size = longest; size > 0; --size) {
    if (auto block = attempt(size)) return block;
  }
  return std::nullopt;
}

}  // namespace needlefish
