// Each weight is its exact product, rounded once. Wider arithmetic is used only where float could
// not hold that product.
#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <vector>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "core/scales.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {
namespace {

// Rounds an inexact value to the neighbouring float whose last bit is set. Rounding that float to a
// narrower type then gives the same result as rounding the value itself.
float round_to_odd(double exact) {
  const auto nearest = static_cast<float>(exact);
  const auto overshot = static_cast<std::uint32_t>(std::abs(nearest) > std::abs(exact));
  const auto inexact = static_cast<std::uint32_t>(nearest != exact);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshot) | inexact);
}

// An exact value, as the nearest double and the rest.
struct TwoDoubles {
  double high;
  double low;
};

double round_to_odd(TwoDoubles exact) {
  if (exact.low == 0) return exact.high;
  const auto overshot = static_cast<std::uint64_t>((exact.low < 0) != (exact.high < 0));
  return std::bit_cast<double>((std::bit_cast<std::uint64_t>(exact.high) - overshot) | 1);
}

TwoDoubles exact_sum(double a, double b) {
  const double high = a + b;
  const double part = high - a;
  return {high, (a - (high - part)) + (b - part)};
}

// (value - zero_point) * scale, likewise rounded to an odd double.
double product_rounded_to_odd(double value, double zero_point, double scale) {
  const auto [high, low] = exact_sum(value, -zero_point);
  const double product = std::fma(high, scale, low * scale);
  return round_to_odd({product, std::fma(low, scale, std::fma(high, scale, -product))});
}

// Spreads a row's values from its groups to its columns.
void spread(const QuantizedView& weight, std::span<const float> by_group,
            std::span<float> by_column) {
  const WeightInfo& info = weight.info;
  if (info.has_group_index) {
    std::ranges::transform(weight.group_index, by_column.begin(),
                           [&](std::int32_t group) { return by_group[group]; });
    return;
  }
  const std::int64_t size = columns_per_group(info);
  for (std::int64_t group = 0; group < info.groups; ++group) {
    std::fill_n(&by_column[group * size], std::min(size, info.k - group * size), by_group[group]);
  }
}

class RowDecoder {
 public:
  RowDecoder(const QuantizedView& weight, FloatType type)
      : weight_(weight),
        narrows_(type != FloatType::kFloat32),
        by_group_(weight.info.groups),
        values_(weight.info.k),
        zero_points_(weight.info.k,
                     static_cast<float>(implied_zero_point(weight.info.scheme.weight))),
        scales_(weight.info.k) {}

  // Floats that give the right weights when stored as the type.
  std::span<const float> decode(std::int64_t row) {
    load(row);
    const WeightInfo& info = weight_.info;
    const bool multiplies = info.channel_scales == ChannelScales::kMultiply;
    const double factor = multiplies ? weight_.channel_scales[row] : 1;
    // A float holds the product of an 8-bit value and a 16-bit scale, but no wider one.
    const bool is_wide = info.scale_type == ScaleType::kFloat32 ||
                         info.channel_scales == ChannelScales::kDivide ||
                         has_fine_values(info.scheme.weight);
    if (info.scheme.zero_points == ZeroPoints::kMinimum) {
      combine([this](double value, double minimum, double scale) {
        return to_float(round_to_odd(exact_sum(value * scale, minimum)));
      });
    } else if (info.scheme.zero_points == ZeroPoints::kFloat || (is_wide && multiplies)) {
      combine([=, this](double value, double zero_point, double scale) {
        return to_float(product_rounded_to_odd(value, zero_point, scale * factor));
      });
    } else if (multiplies || (is_wide && narrows_)) {
      combine([=, this](double value, double zero_point, double scale) {
        return to_float((value - zero_point) * scale * factor);
      });
    } else {
      combine(
          [](float value, float zero_point, float scale) { return (value - zero_point) * scale; });
    }
    return values_;
  }

 private:
  void load(std::int64_t row) {
    const WeightInfo& info = weight_.info;
    const ElementTraits element = traits_of(info.scheme.weight);
    if (element.kind == ElementKind::kFloat) {
      load_scales(weight_.codes.data(), info.scale_type, row * info.k, values_);
    } else {
      std::ranges::transform(weight_.codes.subspan(row * info.k, info.k), values_.begin(),
                             [=](std::uint8_t code) { return code_value(element, code); });
    }
    if (info.scheme.zero_points != ZeroPoints::kNone) {
      load_zero_points(weight_, row, by_group_);
      spread(weight_, by_group_, zero_points_);
    }
    load_scales(weight_.scales.data(), info.scale_type, row * info.groups, by_group_);
    if (info.channel_scales == ChannelScales::kDivide) {
      for (float& scale : by_group_) scale /= weight_.channel_scales[row];
    }
    spread(weight_, by_group_, scales_);
  }

  template <typename Product>
  void combine(const Product& product) {
    for (std::size_t column = 0; column < values_.size(); ++column) {
      values_[column] = product(values_[column], zero_points_[column], scales_[column]);
    }
  }

  [[nodiscard]] float to_float(double product) const {
    return narrows_ ? round_to_odd(product) : static_cast<float>(product);
  }

  const QuantizedView& weight_;
  bool narrows_;
  std::vector<float> by_group_;
  // These have an entry for each column.
  std::vector<float> values_;
  std::vector<float> zero_points_;
  std::vector<float> scales_;
};

}  // namespace

void dequantize(const QuantizedView& weight, FloatType type, std::span<std::byte> out,
                const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  check_weight("dequantize", weight, parallel_for);
  require(std::ssize(out) == info.n * info.k * size_of(type),
          "dequantize: the output must be [N, K] = [", info.n, ", ", info.k, "] of ", type,
          ", got ", out.size(), " bytes");
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    RowDecoder decoder(weight, type);
    for (std::int64_t row = begin; row < end; ++row) {
      store_floats(out.data(), type, row * info.k, decoder.decode(row));
    }
  });
}

}  // namespace needlefish
