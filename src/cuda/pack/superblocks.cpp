// Packs two levels of scales. Each record has its slots' multipliers, and a copy of their
// superblock's factors.
#include "core/superblocks.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/scales.h"
#include "cuda/pack/rows.h"

namespace needlefish::cuda {
namespace {

constexpr int kTopExponent = top_scale_exponent(layout::Element::kFloat16);

// A row's scales are its first series of values, and any minimums are its second.
int count_series(layout::RecordFormat format) { return format.has_minimums ? 2 : 1; }

// Where one series has its multiplier and its factor for a group.
struct Place {
  Place(const Geometry& geometry, std::int64_t row, std::int64_t group, int series) {
    const layout::RecordFormat format = geometry.sections.format;
    const std::size_t record = geometry.record_offset(row, group / format.slots);
    const int channel = Geometry::channel_of(row);
    const int bit = series * format.multiplier_bits;
    multiplier =
        record + scale_offset(format, static_cast<int>(group % format.slots), channel) + bit / 8;
    shift = bit % 8;
    factor = record + factor_offset(format, channel) + series * sizeof(std::uint16_t);
  }

  std::size_t multiplier;
  int shift;
  std::size_t factor;
};

// What a row's factors are multiplied by in its records, given the epilogue's scale for the row.
float normaliser(layout::RecordFormat format, float channel_scale) {
  return std::ldexp(1 / channel_scale, kTopExponent + multiplier_exponent(format));
}

}  // namespace

void pack_superblocks(const QuantizedView& weight, const Geometry& geometry, std::int64_t row,
                      std::byte* packed) {
  const layout::RecordFormat format = geometry.sections.format;
  const std::int64_t groups = weight.info.groups;
  const int block_groups = superblock_groups(weight.info.scheme);
  std::vector<float> products(count_series(format) * groups);
  load_scales(weight.scales.data(), ScaleType::kFloat32, row * groups,
              std::span(products).first(groups));
  if (format.has_minimums) load_zero_points(weight, row, std::span(products).subspan(groups));

  std::vector<Superblock> blocks;
  float largest = 0;
  for (std::size_t first = 0; first < products.size(); first += block_groups) {
    const std::span block = std::span(products).subspan(first, block_groups);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): The weight has been validated.
    blocks.push_back(factor_superblock(block, format.multiplier_bits).value());
    largest = std::max(largest, std::abs(blocks.back().factor));
  }
  const int exponent = largest == 0 ? 0 : std::ilogb(largest);
  const float channel_scale = std::ldexp(1.0F, exponent + multiplier_exponent(format));
  store_float(packed + geometry.sections.channel_scales, FloatType::kFloat32, row, channel_scale);

  const float lift = normaliser(format, channel_scale);
  for (int series = 0; series < count_series(format); ++series) {
    for (std::int64_t group = 0; group < groups; ++group) {
      const Superblock& block = blocks[(series * groups + group) / block_groups];
      const Place place(geometry, row, group, series);
      packed[place.multiplier] |= static_cast<std::byte>(block.multipliers[group % block_groups])
                                  << place.shift;
      if (group % format.slots != 0) continue;
      store_float(packed + place.factor, FloatType::kFloat16, 0, block.factor * lift);
    }
  }
}

void unpack_superblocks(const std::byte* packed, const Geometry& geometry, std::int64_t row,
                        const QuantizedBuffers& weight) {
  const layout::RecordFormat format = geometry.sections.format;
  const std::int64_t groups = geometry.info.groups;
  const float lift = normaliser(
      format, load_float(packed + geometry.sections.channel_scales, FloatType::kFloat32, row));
  const int mask = (1 << format.multiplier_bits) - 1;
  for (int series = 0; series < count_series(format); ++series) {
    void* const products =
        series == 0 ? static_cast<void*>(weight.scales.data()) : weight.zero_points.data();
    for (std::int64_t group = 0; group < groups; ++group) {
      const Place place(geometry, row, group, series);
      const int bits = std::to_integer<int>(packed[place.multiplier] >> place.shift) & mask;
      const Superblock block{load_float(packed + place.factor, FloatType::kFloat16, 0) / lift,
                             {static_cast<std::int8_t>(bits)}};
      store_float(products, FloatType::kFloat32, row * groups + group, block.product(0));
    }
  }
}

}  // namespace needlefish::cuda
