#include "core/superblocks.h"

#include <algorithm>
#include <cmath>

#include "core/float_bits.h"

namespace needlefish {
namespace {

// No product is more than 128 times the factor.
std::optional<Superblock> divide_by(float factor, std::span<const float> products, int bits) {
  Superblock block{.factor = factor};
  int misses = 0;  // With no early exit the loop vectorises.
  for (std::size_t group = 0; group < products.size(); ++group) {
    const auto multiplier = static_cast<int>(products[group] / factor);
    misses |= static_cast<int>(static_cast<float>(multiplier) * factor != products[group]) |
              static_cast<int>(multiplier < lowest_multiplier(bits)) |
              static_cast<int>(multiplier > highest_multiplier(bits));
    block.multipliers[group] = static_cast<std::int8_t>(multiplier);
  }
  return misses == 0 ? std::optional(block) : std::nullopt;
}

}  // namespace

// The factor is the largest product over that product's multiplier. Quantisers use the whole range
// of multipliers, so one of the first few tries usually succeeds.
std::optional<Superblock> factor_superblock(std::span<const float> products, int multiplier_bits) {
  const float largest = std::ranges::max(products, {}, [](float each) { return std::abs(each); });
  if (largest == 0) return Superblock{};
  // The factor's sign is free, so the largest product can lie on the longer side of the range.
  const int lowest = lowest_multiplier(multiplier_bits);
  const int toward_zero = lowest < 0 ? 1 : -1;
  for (int multiplier = lowest < 0 ? lowest : highest_multiplier(multiplier_bits); multiplier != 0;
       multiplier += toward_zero) {
    const float factor = round_to(FloatType::kFloat16, largest / static_cast<float>(multiplier));
    if (factor * static_cast<float>(multiplier) != largest) continue;
    if (const auto block = divide_by(factor, products, multiplier_bits)) return block;
  }
  return std::nullopt;
}

}  // namespace needlefish
