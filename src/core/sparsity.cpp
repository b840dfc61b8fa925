#include "core/sparsity.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"

namespace needlefish {
namespace {

using layout::kept_position;
using layout::kQuadInputs;

// A bit for each position of the quad.
unsigned nonzeros(WeightElement element, std::uint8_t zero, const std::uint8_t* quad) {
  unsigned mask = 0;
  for (int i = 0; i < kQuadInputs; ++i) {
    mask |= static_cast<unsigned>(without_negative_zero(element, quad[i]) != zero) << i;
  }
  return mask;
}

}  // namespace

void keep_only(int pattern, float* quad) {
  for (int i = 0; i < kQuadInputs; ++i) {
    if (i != kept_position(pattern, 0) && i != kept_position(pattern, 1)) quad[i] = 0;
  }
}

void prune_by_magnitude(std::span<float> values) {
  for (std::size_t first = 0; first < values.size(); first += kQuadInputs) {
    float* const quad = &values[first];
    const auto key = [=](int i) { return std::bit_cast<std::uint32_t>(std::abs(quad[i])); };
    keep_only(layout::pattern_of_largest(key(0), key(1), key(2), key(3)), quad);
  }
}

std::uint8_t zero_code_of(const WeightInfo& info, std::span<const std::uint8_t> zero_points,
                          std::int64_t row, std::int64_t group) {
  return zero_points.empty() ? zero_code(info.scheme.weight)
                             : zero_points[row * info.groups + group];
}

void check_pattern(std::string_view operation, const QuantizedView& weight, std::int64_t row) {
  const WeightInfo& info = weight.info;
  const std::uint8_t* const codes = &weight.codes[row * info.k];
  const std::int64_t group_size = columns_per_group(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    const std::uint8_t zero = zero_code_of(info, weight.zero_points, row, group);
    const std::int64_t end = std::min(info.k, (group + 1) * group_size);
    for (std::int64_t column = group * group_size; column < end; column += kQuadInputs) {
      const int count = std::popcount(nonzeros(info.scheme.weight, zero, codes + column));
      require(count <= 2, operation, ": ", info.scheme,
              " allows two non-zero weights in four, got ", count, " at row ", row, ", column ",
              column, " and the next three");
    }
  }
}

void compress_quads(WeightElement element, std::uint8_t zero, std::span<const std::uint8_t> codes,
                    std::uint8_t* kept, std::uint8_t* metadata) {
  for (std::size_t first = 0; first < codes.size(); first += kQuadInputs) {
    const int pattern =
        layout::pattern_holding(static_cast<int>(nonzeros(element, zero, &codes[first])));
    *metadata++ = pattern;
    for (int i = 0; i < 2; ++i) {
      *kept++ = without_negative_zero(element, codes[first + kept_position(pattern, i)]);
    }
  }
}

void expand_quads(std::uint8_t zero, const std::uint8_t* kept, const std::uint8_t* metadata,
                  std::span<std::uint8_t> codes) {
  std::ranges::fill(codes, zero);
  for (std::size_t first = 0; first < codes.size(); first += kQuadInputs, ++metadata) {
    for (int i = 0; i < 2; ++i) codes[first + kept_position(*metadata, i)] = *kept++;
  }
}

}  // namespace needlefish
