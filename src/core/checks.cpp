#include "core/checks.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <vector>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "core/sparsity.h"
#include "core/token_code.h"

namespace needlefish {
namespace {

void check_group_index_size(std::string_view operation, const WeightInfo& info, std::int64_t size) {
  require(info.has_group_index || size == 0, operation,
          ": group_index must be empty unless has_group_index is set, got ", size, " elements");
  require(!info.has_group_index || size == info.k, operation,
          ": group_index must have K = ", info.k, " elements, got ", size);
}

void check_static_size(std::string_view operation, const Scheme& scheme, std::string_view name,
                       bool wanted, std::size_t size) {
  require(wanted || size == 0, operation, ": ", scheme, " has no static ", name, ", got ", size,
          " elements");
  require(!wanted || size == 1, operation, ": ", scheme, " needs an ", name,
          " of one element, which comes from calibration, got ", size, " elements");
}

void check_static_values(std::string_view operation, const QuantizedView& weight) {
  for (const float scale : weight.input_scale) {
    require(std::isfinite(scale) && scale >= layout::kLeastTokenScale, operation, ": ",
            FieldName{"input_scale"},
            ", which comes from calibration, must be finite and at least 2^-126, got ", scale);
  }
  const layout::TokenCode code = token_code(weight.info.scheme.activation);
  const auto lowest = static_cast<int>(layout::lowest_code(code));
  const auto highest = static_cast<int>(layout::highest_code(code));
  for (const std::int32_t zero_point : weight.input_zero_point) {
    require(zero_point >= lowest && zero_point <= highest, operation, ": ",
            FieldName{"input_zero_point"}, " must be from ", lowest, " to ", highest, ", got ",
            zero_point);
  }
}

template <typename Arrays>
void check_sizes_but_codes(std::string_view operation, const WeightInfo& info,
                           const Arrays& arrays) {
  const std::int64_t scales = info.n * info.groups;
  require(std::ssize(arrays.scales) == scales * size_of(info.scale_type), operation,
          ": scales must be [N, G] = [", info.n, ", ", info.groups, "] of ", info.scale_type,
          ", got ", arrays.scales.size(), " bytes");
  if (info.scheme.zero_points == ZeroPoints::kNone) {
    require(arrays.zero_points.empty(), operation,
            ": zero_points need a scheme that has -zp, -fzp or -min, got ", info.scheme);
  } else {
    const bool floats = has_float_zero_points(info.scheme);
    require(std::ssize(arrays.zero_points) == scales * zero_point_size(info), operation, ": ",
            info.scheme, " needs zero_points of [N, G] = [", info.n, ", ", info.groups, "] of ",
            floats ? to_string(info.scale_type) : "uint8", ", got ", arrays.zero_points.size(),
            " bytes");
  }
  check_group_index_size(operation, info, std::ssize(arrays.group_index));
  if (info.channel_scales == ChannelScales::kNone) {
    require(arrays.channel_scales.empty(), operation,
            ": channel_scales must be empty unless they multiply or divide, got ",
            arrays.channel_scales.size(), " elements");
  } else {
    require(std::ssize(arrays.channel_scales) == info.n, operation,
            ": channel_scales must have N = ", info.n, " elements, got ",
            arrays.channel_scales.size());
  }
  check_static_size(operation, info.scheme, "input_scale", info.scheme.static_activations,
                    arrays.input_scale.size());
  check_static_size(operation, info.scheme, "input_zero_point", has_input_zero_point(info.scheme),
                    arrays.input_zero_point.size());
}

template <typename Arrays>
void check_sizes(std::string_view operation, const WeightInfo& info, const Arrays& arrays) {
  require(std::ssize(arrays.codes) == info.n * info.k * code_size(info), operation,
          ": codes must be [N, K] = [", info.n, ", ", info.k, "], got ",
          arrays.codes.size() / code_size(info), " elements");
  check_sizes_but_codes(operation, info, arrays);
}

void check_scale_type(std::string_view operation, const WeightInfo& info) {
  if (const std::optional type = fixed_scale_type(info.scheme)) {
    require(info.scale_type == type, operation, ": the scales of ", info.scheme, " must be ", *type,
            ", got ", info.scale_type);
  } else {
    require(size_of(info.scale_type) > 1, operation, ": the scales of ", info.scheme,
            " must be float32, float16 or bfloat16, got ", info.scale_type);
  }
}

// `scales` are the row's.
void check_channel_scale(std::string_view operation, const QuantizedView& weight, std::int64_t row,
                         std::span<const float> scales) {
  const float channel_scale = weight.channel_scales[row];
  require(std::isfinite(channel_scale), operation, ": ", FieldName{"channel_scales"},
          " must be finite, got ", channel_scale, " at row ", row);
  if (weight.info.channel_scales != ChannelScales::kDivide) return;
  require(channel_scale != 0, operation, ": ", FieldName{"channel_scales"},
          " that divide must not be zero, got ", channel_scale, " at row ", row);
  for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
    const float scale = scales[group] / channel_scale;
    require(std::isfinite(scale), operation, ": scales / ", FieldName{"channel_scales"},
            " must be finite, got ", scale, " at row ", row, ", column ", group);
  }
}

// `values` are a row's scales or minimums.
void check_groups(std::string_view operation, std::string_view name, const Scheme& scheme,
                  std::int64_t row, std::span<const float> values) {
  check_finite(operation, name, row, values);
  if (!has_superblocks(scheme)) return;
  const int bits = scheme.multiplier_bits;
  const int groups = superblock_groups(scheme);
  for (std::int64_t first = 0; first < std::ssize(values); first += groups) {
    require(factor_superblock(values.subspan(first, groups), bits).has_value(), operation, ": in ",
            scheme, ", each ", groups, " ", FieldName{name},
            " must be multiples of one float16, by ", lowest_multiplier(bits), " to ",
            highest_multiplier(bits), ", got others at row ", row, ", column ", first);
  }
}

// `floats` is scratch for G of them.
void check_row(std::string_view operation, const QuantizedView& weight, std::int64_t row,
               std::span<float> floats) {
  const WeightInfo& info = weight.info;
  if (!weight.codes.empty()) {
    check_codes(operation, "codes", info.scheme.weight, row,
                weight.codes.subspan(row * info.k, info.k));
  }
  if (info.scheme.zero_points == ZeroPoints::kInteger) {
    check_codes(operation, "zero_points", info.scheme.weight, row,
                weight.zero_points.subspan(row * info.groups, info.groups));
  } else if (has_float_zero_points(info.scheme)) {
    load_zero_points(weight, row, floats);
    check_groups(operation, "zero_points", info.scheme, row, floats);
  }
  if (info.scheme.sparsity == Sparsity::kWeights) check_pattern(operation, weight, row);
  load_scales(weight.scales.data(), info.scale_type, row * info.groups, floats);
  check_groups(operation, "scales", info.scheme, row, floats);
  if (!weight.channel_scales.empty()) check_channel_scale(operation, weight, row, floats);
}

// `floats` is scratch for K of them.
void check_float_row(std::string_view operation, const QuantizedView& weight, std::int64_t row,
                     std::span<float> floats) {
  const WeightInfo& info = weight.info;
  load_scales(weight.codes.data(), info.scale_type, row * info.k, floats);
  check_finite(operation, "codes", row, floats);
  const float scale = load_scale(weight.scales.data(), info.scale_type, row);
  require(scale == 1, operation, ": the scales of w16a16 must be 1, got ", scale, " at row ", row);
}

void check_fp8_codes(std::string_view operation, std::string_view name, std::int64_t row,
                     std::span<const std::uint8_t> codes) {
  constexpr std::uint8_t kNan = 0x7F;  // With either sign.
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & kNan);
  if (largest != kNan) return;
  for (std::int64_t column = 0; column < std::ssize(codes); ++column) {
    require((codes[column] & kNan) != kNan, operation, ": FP8 ", FieldName{name},
            " must not be NaN, got ", codes[column], " at row ", row, ", column ", column);
  }
}

// The arrays have their sizes, or the codes are left out.
void check_values(std::string_view operation, const QuantizedView& weight,
                  const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  check_group_index(operation, info, weight.group_index);
  check_static_values(operation, weight);
  const bool is_float = info.scheme == kUnquantized;
  const auto check = is_float ? check_float_row : check_row;
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> floats(is_float ? info.k : info.groups);
    for (std::int64_t row = begin; row < end; ++row) check(operation, weight, row, floats);
  });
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
  check_scheme(operation, info.scheme);
  check_scale_type(operation, info);
  require(info.scheme != kUnquantized ||
              (!info.has_group_index && info.channel_scales == ChannelScales::kNone),
          operation, ": w16a16 has no group_index or channel_scales, got some");
  require(info.channel_scales == ChannelScales::kNone ||
              (info.scheme.zero_points != ZeroPoints::kMinimum && !has_superblocks(info.scheme)),
          operation, ": -min and -k exclude channel_scales, got some with ", info.scheme);
  require(!has_superblocks(info.scheme) || info.k % kSuperblockColumns == 0, operation, ": ",
          info.scheme, " needs K to be a multiple of ", kSuperblockColumns, ", got ", info.k);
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
  if (info.scheme.sparsity != Sparsity::kNone) {
    require(info.k % layout::kQuadInputs == 0, operation, ": ", info.scheme,
            " needs K to be a multiple of 4, got ", info.k);
  }
  require(!info.has_group_index || takes_group_index(info.scheme), operation,
          ": 2:4 sparsity, -relu2, -k and groups of activations exclude a ",
          FieldName{"group_index"}, ", got one with ", info.scheme);
  if (!quantizes_activations(info.scheme)) return;
  require(info.k <= kMaxQuantizedInputs, operation,
          ": with quantised activations K must be at most ", kMaxQuantizedInputs, ", got ", info.k);
  if (!info.has_group_index) check_slots(operation, info, plan_slots(info, {}));
}

void check_slots(std::string_view operation, const WeightInfo& info, const SlotShape& shape) {
  const std::int64_t positions = shape.slots * shape.slot_size;
  require(!quantizes_activations(info.scheme) || positions <= kMaxQuantizedInputs, operation,
          ": with quantised activations K must be at most ", kMaxQuantizedInputs,
          " once each group is padded to a multiple of ", shape.slot_size, " columns, got ",
          positions);
}

void check_weight(std::string_view operation, const QuantizedView& weight,
                  const ParallelFor& parallel_for) {
  check_info(operation, weight.info);
  check_sizes(operation, weight.info, weight);
  check_values(operation, weight, parallel_for);
}

void check_all_but_codes(std::string_view operation, const QuantizedView& weight,
                         const ParallelFor& parallel_for) {
  const Scheme& scheme = weight.info.scheme;
  check_info(operation, weight.info);
  require(weight.codes.empty() && scheme != kUnquantized && scheme.sparsity != Sparsity::kWeights,
          operation, ": only a dense, quantised weight can leave out its codes, got ", scheme);
  check_sizes_but_codes(operation, weight.info, weight);
  check_values(operation, weight, parallel_for);
}

void check_buffers(std::string_view operation, const WeightInfo& info,
                   const QuantizedBuffers& buffers) {
  check_sizes(operation, info, buffers);
}

void check_buffers_but_codes(std::string_view operation, const WeightInfo& info,
                             const QuantizedBuffers& buffers) {
  check_sizes_but_codes(operation, info, buffers);
}

void check_group_index(std::string_view operation, const WeightInfo& info,
                       std::span<const std::int32_t> group_index) {
  check_group_index_size(operation, info, std::ssize(group_index));
  for (std::int64_t column = 0; column < std::ssize(group_index); ++column) {
    const std::int32_t group = group_index[column];
    require(group >= 0 && group < info.groups, operation, ": ", FieldName{"group_index"},
            " must be from 0 to G - 1 = ", info.groups - 1, ", got ", group, " at column ", column);
  }
  if (info.has_group_index && quantizes_activations(info.scheme)) {
    check_slots(operation, info, plan_slots(info, group_index));
  }
}

// The next two first ask whether anything is wrong, in a loop with no exit so that it vectorises.

void check_codes(std::string_view operation, std::string_view name, WeightElement element,
                 std::int64_t row, std::span<const std::uint8_t> codes) {
  if (traits_of(element).kind == ElementKind::kE4m3)
    return check_fp8_codes(operation, name, row, codes);
  const int largest = largest_code(element);
  std::uint8_t used_bits = 0;
  for (const std::uint8_t code : codes) used_bits |= code;
  if (used_bits <= largest) return;
  for (std::int64_t column = 0; column < std::ssize(codes); ++column) {
    require(codes[column] <= largest, operation, ": ", FieldName{name}, " must be from 0 to ",
            largest, ", got ", codes[column], " at row ", row, ", column ", column);
  }
}

void check_finite(std::string_view operation, std::string_view name, std::int64_t row,
                  std::span<const float> values) {
  int non_finite = 0;
  for (const float value : values) non_finite |= static_cast<int>(!std::isfinite(value));
  if (non_finite == 0) return;
  for (std::int64_t column = 0; column < std::ssize(values); ++column) {
    require(std::isfinite(values[column]), operation, ": ", FieldName{name},
            " must be finite, got ", values[column], " at row ", row, ", column ", column);
  }
}

}  // namespace needlefish
