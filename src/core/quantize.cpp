#include "needlefish/quantize.h"

#include <algorithm>
#include <array>
#include <limits>
#include <mutex>
#include <optional>
#include <vector>

#include "core/checks.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/grids.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "core/sparsity.h"

namespace needlefish {
namespace {

double largest_finite(FloatType type) {
  if (type == FloatType::kFloat32) return std::numeric_limits<float>::max();
  return type == FloatType::kFloat16 ? float16_to_float(0x7BFF) : bfloat16_to_float(0x7F7F);
}

// Calls visit(row, its values as floats), on any of the threads.
template <typename Visit>
void for_each_row(const MatrixView& weight, const ParallelFor& parallel_for, const Visit& visit) {
  run_parallel(parallel_for, weight.rows, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(weight.columns);
    for (std::int64_t row = begin; row < end; ++row) {
      load_row(weight, row, values);
      check_finite("quantize", "the weight", row, values);
      visit(row, std::span(values));
    }
  });
}

// The last group may be short.
template <typename Element>
std::span<Element> group_of(std::span<Element> row, std::int64_t size, std::int64_t group) {
  return row.subspan(group * size, std::min(size, std::ssize(row) - group * size));
}

// The extents of blocks that span several rows, which take a pass of their own over the weight.
class BlockExtents {
 public:
  BlockExtents(const MatrixView& weight, std::int64_t rows, std::int64_t columns,
               const ParallelFor& parallel_for)
      : rows_(rows),
        groups_(divide_up(weight.columns, columns)),
        extents_(divide_up(weight.rows, rows) * groups_, kEmpty) {
    std::mutex mutex;
    for_each_row(weight, parallel_for, [&](std::int64_t row, std::span<const float> values) {
      std::vector<Extent> found(groups_);
      for (std::int64_t group = 0; group < groups_; ++group) {
        found[group] = find_extent(group_of(values, columns, group));
      }
      const std::scoped_lock lock(mutex);
      for (std::int64_t group = 0; group < groups_; ++group) {
        Extent& extent = extents_[row / rows_ * groups_ + group];
        extent = {std::min(extent.lowest, found[group].lowest),
                  std::max(extent.highest, found[group].highest)};
      }
    });
  }

  [[nodiscard]] Extent at(std::int64_t row, std::int64_t group) const {
    return extents_[row / rows_ * groups_ + group];
  }

 private:
  static constexpr Extent kEmpty{std::numeric_limits<float>::max(),
                                 std::numeric_limits<float>::lowest()};

  std::int64_t rows_;
  std::int64_t groups_;
  std::vector<Extent> extents_;
};

void store_grid(Grid grid, const WeightInfo& info, std::int64_t index,
                const QuantizedBuffers& out) {
  store_scale(out.scales.data(), info.scale_type, index, grid.scale);
  if (info.scheme.zero_points == ZeroPoints::kInteger) {
    out.zero_points[index] = static_cast<std::uint8_t>(grid.zero_point);
  } else if (info.scheme.zero_points == ZeroPoints::kFloat) {
    store_scale(out.zero_points.data(), info.scale_type, index, grid.zero_point);
  } else if (info.scheme.zero_points == ZeroPoints::kMinimum) {
    store_scale(out.zero_points.data(), info.scale_type, index, grid.minimum);
  }
}

void copy_floats(const MatrixView& weight, const QuantizedBuffers& out,
                 const ParallelFor& parallel_for) {
  for_each_row(weight, parallel_for, [&](std::int64_t row, std::span<const float> values) {
    store_floats(out.codes.data(), weight.type, row * weight.columns, values);
    store_float(out.scales.data(), weight.type, row, 1);
  });
}

}  // namespace

WeightInfo quantized_info(const MatrixView& weight, const Scheme& scheme) {
  check_dimension("quantize", "K", weight.columns);
  WeightInfo info{
      .scheme = scheme,
      .scale_type = weight.type == FloatType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16,
      .n = weight.rows,
      .k = weight.columns,
      .channel_scales = scheme == kNvfp4 ? ChannelScales::kDivide : ChannelScales::kNone,
  };
  info.scale_type = fixed_scale_type(scheme).value_or(info.scale_type);
  if (scheme == kUnquantized) info.scale_type = scale_type_of(weight.type);
  info.groups = divide_up(info.k, columns_per_group(info));
  check_info("quantize", info);
  return info;
}

void quantize(const MatrixView& weight, const Scheme& scheme, const QuantizedBuffers& out,
              const ParallelFor& parallel_for) {
  const WeightInfo info = quantized_info(weight, scheme);
  require(weight.data != nullptr, "quantize: the weight must have data, got a null pointer");
  check_buffers("quantize", info, out);
  if (scheme == kUnquantized) return copy_floats(weight, out, parallel_for);
  std::ranges::fill(out.input_scale, 0.0F);
  std::ranges::fill(out.input_zero_point, 0);

  const std::int64_t group_size = columns_per_group(info);
  std::optional<BlockExtents> blocks;
  if (scheme.per_tensor || scheme.block_rows != 0) {
    blocks.emplace(weight, scheme.per_tensor ? info.n : scheme.block_rows, group_size,
                   parallel_for);
  }
  float divisor = 1;
  if (scheme == kNvfp4) {
    divisor = nvfp4_divisor(BlockExtents(weight, info.n, info.k, parallel_for).at(0, 0));
    std::ranges::fill(out.channel_scales, divisor);
  }
  const bool is_sparse = scheme.sparsity == Sparsity::kWeights;
  const double limit = largest_finite(weight.type);
  // This many groups choose their grids together.
  const int together = has_superblocks(scheme) ? superblock_groups(scheme) : 1;
  for_each_row(weight, parallel_for, [&](std::int64_t row, std::span<float> row_values) {
    const std::span row_codes = out.codes.subspan(row * info.k, info.k);
    if (is_sparse) prune_by_magnitude(row_values);
    std::array<Extent, kMostSuperblockGroups> extents{};
    std::array<Grid, kMostSuperblockGroups> grids{};
    for (std::int64_t first = 0; first < info.groups; first += together) {
      const auto values = [&](int i) { return group_of(row_values, group_size, first + i); };
      for (int i = 0; i < together; ++i) {
        extents[i] = blocks ? blocks->at(row, first + i) : find_extent(values(i));
      }
      if (has_superblocks(scheme)) {
        choose_superblock_grids(extents, info, std::span(grids).first(together));
      } else {
        grids[0] = choose_grid(extents[0], info, divisor);
      }
      for (int i = 0; i < together; ++i) {
        encode(values(i), grids[i], scheme.weight, limit,
               group_of(row_codes, group_size, first + i));
        store_grid(grids[i], info, row * info.groups + first + i, out);
      }
    }
    if (!is_sparse) return;
    for (std::uint8_t& code : row_codes) code = without_negative_zero(scheme.weight, code);
  });
}

QuantizedWeight quantize(const MatrixView& weight, const Scheme& scheme,
                         const ParallelFor& parallel_for) {
  QuantizedWeight quantized(quantized_info(weight, scheme));
  quantize(weight, scheme, quantized.buffers(), parallel_for);
  return quantized;
}

}  // namespace needlefish
