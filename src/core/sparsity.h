// 2:4 weights on the host. A pruned weight holds the code of zero, so its pattern is in its codes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "layout/sparsity.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

// Makes the other two values of a quad +0.
void keep_only(int pattern, float* quad);

// Leaves the two largest magnitudes of each quad, and makes the others +0. NaN is the largest.
void prune_by_magnitude(std::span<float> values);

// What stands for zero in a group. `zero_points` are a weight's, and may be empty.
std::uint8_t zero_code_of(const WeightInfo& info, std::span<const std::uint8_t> zero_points,
                          std::int64_t row, std::int64_t group);

// FP8 has two zeros, and a sparse weight keeps only the positive one.
constexpr std::uint8_t without_negative_zero(WeightElement element, std::uint8_t code) {
  return element == WeightElement::kFp8 && code == 0x80 ? 0 : code;
}

// Refuses a quad with more than two codes that are not zero.
void check_pattern(std::string_view operation, const QuantizedView& weight, std::int64_t row);

// Halves whole quads of one group, which passed check_pattern(), and gives a pattern for each.
void compress_quads(WeightElement element, std::uint8_t zero, std::span<const std::uint8_t> codes,
                    std::uint8_t* kept, std::uint8_t* metadata);

void expand_quads(std::uint8_t zero, const std::uint8_t* kept, const std::uint8_t* metadata,
                  std::span<std::uint8_t> codes);

}  // namespace needlefish
