#include "core/checks.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <vector>

#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

void check_group_index_size(std::string_view operation, const WeightInfo& info, std::int64_t size) {
  require(info.has_group_index || size == 0, operation,
          ": group_index must be empty unless has_group_index is set, got ", size, " elements");
  require(!info.has_group_index || size == info.k, operation,
          ": group_index must have K = ", info.k, " elements, got ", size);
}

template <typename Arrays>
void check_sizes(std::string_view operation, const WeightInfo& info, const Arrays& arrays) {
  const std::int64_t scales = info.n * info.groups;
  require(std::ssize(arrays.codes) == info.n * info.k, operation, ": codes must be [N, K] = [",
          info.n, ", ", info.k, "], got ", arrays.codes.size(), " elements");
  require(std::ssize(arrays.scales) == scales * size_of(info.scale_type), operation,
          ": scales must be [N, G] = [", info.n, ", ", info.groups, "] of ", info.scale_type,
          ", got ", arrays.scales.size(), " bytes");
  if (info.scheme.zero_points) {
    require(std::ssize(arrays.zero_points) == scales, operation, ": ", info.scheme,
            " needs zero_points of [N, G] = [", info.n, ", ", info.groups, "], got ",
            arrays.zero_points.size(), " elements");
  } else {
    require(arrays.zero_points.empty(), operation,
            ": zero_points need a scheme that ends in -zp, got ", info.scheme);
  }
  check_group_index_size(operation, info, std::ssize(arrays.group_index));
}

}  // namespace

void check_dimension(std::string_view operation, std::string_view name, std::int64_t value) {
  require(value >= 1 && value <= kMaxDimension, operation, ": ", name, " must be from 1 to ",
          kMaxDimension, ", got ", value);
}

void check_info(std::string_view operation, const WeightInfo& info) {
  const bool grouped = info.scheme.group_size != 0;
  check_dimension(operation, "N", info.n);
  check_dimension(operation, "K", info.k);
  if (grouped) check_dimension(operation, "the group size", info.scheme.group_size);
  if (grouped && info.has_group_index) {
    check_dimension(operation, "G", info.groups);
  } else {
    const std::int64_t groups = divide_up(info.k, columns_per_group(info));
    require(info.groups == groups, operation, ": ", info.scheme, " with K = ", info.k,
            " needs G = ", groups, " scales in a row, got ", info.groups);
  }
  require(info.n * std::max(info.k, info.groups) <= kMaxElements, operation,
          ": N * K and N * G must be at most ", kMaxElements, ", got N = ", info.n,
          ", K = ", info.k, ", G = ", info.groups);
}

void check_weight(std::string_view operation, const QuantizedView& weight,
                  const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  check_info(operation, info);
  check_sizes(operation, info, weight);
  check_group_index(operation, info, weight.group_index);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> scales(info.groups);
    for (std::int64_t row = begin; row < end; ++row) {
      check_codes(operation, "codes", info.scheme.weight, row,
                  weight.codes.subspan(row * info.k, info.k));
      if (info.scheme.zero_points) {
        check_codes(operation, "zero_points", info.scheme.weight, row,
                    weight.zero_points.subspan(row * info.groups, info.groups));
      }
      load_floats(weight.scales.data(), info.scale_type, row * info.groups, 1, scales);
      check_finite(operation, "scales", row, scales);
    }
  });
}

void check_buffers(std::string_view operation, const WeightInfo& info,
                   const QuantizedBuffers& buffers) {
  check_sizes(operation, info, buffers);
}

void check_group_index(std::string_view operation, const WeightInfo& info,
                       std::span<const std::int32_t> group_index) {
  check_group_index_size(operation, info, std::ssize(group_index));
  for (std::int64_t column = 0; column < std::ssize(group_index); ++column) {
    const std::int32_t group = group_index[column];
    require(group >= 0 && group < info.groups, operation,
            ": group_index must be from 0 to G - 1 = ", info.groups - 1, ", got ", group,
            " at column ", column);
  }
}

// The next two first ask whether anything is wrong, in a loop with no exit so that it vectorises.

void check_codes(std::string_view operation, std::string_view name, WeightElement element,
                 std::int64_t row, std::span<const std::uint8_t> codes) {
  const int largest = largest_code(element);
  std::uint8_t used_bits = 0;
  for (const std::uint8_t code : codes) used_bits |= code;
  if (used_bits <= largest) return;
  for (std::int64_t column = 0; column < std::ssize(codes); ++column) {
    require(codes[column] <= largest, operation, ": ", name, " must be from 0 to ", largest,
            ", got ", codes[column], " at row ", row, ", column ", column);
  }
}

void check_finite(std::string_view operation, std::string_view name, std::int64_t row,
                  std::span<const float> values) {
  int non_finite = 0;
  for (const float value : values) non_finite |= static_cast<int>(!std::isfinite(value));
  if (non_finite == 0) return;
  for (std::int64_t column = 0; column < std::ssize(values); ++column) {
    require(std::isfinite(values[column]), operation, ": ", name, " must be finite, got ",
            values[column], " at row ", row, ", column ", column);
  }
}

}  // namespace needlefish
