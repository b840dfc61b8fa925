// Packed weights, read as the kernels read them, without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/codes.h"
#include "core/scales.h"
#include "cuda/pack/sections.h"
#include "needlefish/quantize.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using testing_support::random_weight;

struct PackedForGpu {
  explicit PackedForGpu(const QuantizedWeight& weight)
      : layout(plan_layout(weight.info, weight.group_index, DeviceFamily::kCuda)),
        bytes(packed_bytes(layout), std::byte{0xFF}) {
    pack(weight.view(), layout, bytes, testing_support::threads(3));
  }

  template <class T>
  [[nodiscard]] T at(std::size_t offset) const {
    T value;
    std::memcpy(&value, &bytes.at(offset), sizeof value);
    return value;
  }

  PackedLayout layout;
  std::vector<std::byte> bytes;
};

// A word of a lane's nibbles or bytes, put together a bit at a time from its squeezed run.
std::uint32_t find_squeezed_word(const PackedForGpu& packed, std::size_t slab_start,
                                 layout::RecordFormat format, int lane, int index) {
  const int bits = format.squeezed_bits;
  const int field_bits = bits_of(format.code);
  const int spare = field_bits - bits;
  const int head = bits < 4 ? 2 : 4;
  const int wide = index % field_bits;
  std::uint32_t word = 0;
  for (int bit = 0; bit < bits; ++bit) {
    const int in_string = (wide - bits) * bits + bit;
    const int stored = wide < bits ? wide : in_string / spare;
    const int place =
        stored < head ? lane * head + stored : 32 * head + lane * (bits - head) + stored - head;
    const auto source =
        packed.at<std::uint32_t>(slab_start + 4 * (index / field_bits * 32 * bits + place));
    for (int field = 0; field < 32; field += field_bits) {
      word |= (source >> (field + (wide < bits ? bit : bits + in_string % spare)) & 1)
              << (field + bit);
    }
  }
  return word;
}

// The code at a channel and input of a record, found as the PTX manual has the A operand. Signed
// codes are given their unsigned form.
std::uint8_t find_code(const PackedForGpu& packed, std::size_t record, layout::RecordFormat format,
                       int channel, int input) {
  using layout::Code;
  const int slab = channel / 16;
  const int row = channel % 16 / 2 + channel % 2 * 8;
  if (is_direct(format.code)) {  // Core matrices of 8 rows by 16 bytes.
    const int matrix = (slab * 2 + row / 8) * (format.is_sparse ? 5 : 8) + input / 16;
    const auto byte = packed.at<std::uint8_t>(record + (matrix * 128 + row % 8 * 16 + input % 16));
    return format.code == Code::kInt8Direct ? byte ^ 0x80 : byte;
  }
  const int run = 4 / x_bytes(format.code);  // The codes of one register.
  const int lane = row % 8 * 4 + input / run % 4;
  const int fragment_register = row / 8 + input / (4 * run) % 2 * 2;
  const int step = input / (8 * run);
  // A step's codes are one word, two with two registers each, or four.
  const int bits = bits_of(format.code);
  const int word_index = (4 * step + fragment_register) * run * bits / 32;
  int shift = fragment_register * bits % 16 + input % 2 * 16;
  if (format.code == Code::kInt4ToInt8) shift = input % 4 * 8 + row / 8 * 4;
  if (format.code == Code::kInt4ToFp8) shift = input % 4 * 4 + row / 8 * 16;
  if (format.code == Code::kInt8ToInt8) shift = input % 4 * 8;
  if (format.code == Code::kTable) shift = fragment_register * 8 + input % 2 * 4;
  const auto word =
      is_squeezed(format)
          ? find_squeezed_word(packed, record + codes_offset(format, slab), format, lane,
                               word_index)
          : packed.at<std::uint32_t>(record + codes_offset(format, slab, word_index / 4, lane) +
                                     word_index % 4 * 4);
  const auto code = static_cast<std::uint8_t>(word >> shift & ((1U << bits) - 1));
  constexpr std::array kSelected{1, 2, 3, 4, -1, -2, -3, -4, 5, 6, 7, 0, -5, -6, -7, -8};
  return format.code == Code::kInt4ToFp8 && !is_squeezed(format) ? kSelected.at(code) + 8 : code;
}

// Which of a sparse record's codes is at an input, or -1. The PTX manual has the metadata so.
int find_kept(const PackedForGpu& packed, std::size_t record, layout::RecordFormat format,
              int channel, int input) {
  const int row = channel % 16 / 2 + channel % 2 * 8;
  const bool is_wide = x_bytes(format.code) == 2;
  const int lane = row % 8 * 4 + (is_wide ? input / 16 % 4 : input / 32 % 2 * 2 + row / 8);
  const int shift = is_wide ? row / 8 * 16 + input % 16 / 4 * 4 : input % 32 / 4 * 4;
  const auto word = packed.at<std::uint32_t>(record + metadata_offset(format, channel / 16, lane) +
                                             input / 64 * 4);
  const auto first = static_cast<int>(word >> shift & 3);
  const auto second = static_cast<int>(word >> (shift + 2) & 3);
  EXPECT_LT(first, second);
  if (input % 4 != first && input % 4 != second) return -1;
  return input / 4 * 2 + (input % 4 == second ? 1 : 0);
}

// A two-level scale, or else its minimum, as a part of the channel's scale.
double find_product(const PackedForGpu& packed, std::size_t record, layout::RecordFormat format,
                    int slot, int channel, int is_minimum) {
  const std::size_t at = record + scale_offset(format, slot, channel);
  const double multiplier = format.multiplier_bits == 8
                                ? packed.at<std::int8_t>(at + is_minimum) / 128.0
                                : (packed.at<std::uint8_t>(at) >> (4 * is_minimum) & 15) / 16.0;
  const std::byte* const factors = &packed.bytes.at(record + factor_offset(format, channel));
  return multiplier * load_scale(factors, ScaleType::kFloat16, is_minimum) * 0x1p-15;
}

// The weight at a channel and packed position.
double decode_as_a_lane(const PackedForGpu& packed, int channel, int position) {
  const cuda::Sections sections(packed.layout);
  const layout::RecordFormat format = sections.format;
  const std::size_t record = sections.record_offset(channel / 64, position / 128);
  const int input = position % 128;
  const int index =
      format.is_sparse ? find_kept(packed, record, format, channel % 64, input) : input;
  if (index < 0) return 0;
  const std::uint8_t code = find_code(packed, record, format, channel % 64, index);
  const int bits = stored_bits(format);

  const WeightInfo& info = packed.layout.info;
  const int slot = position % 128 * format.slots / 128;
  const double value = code_value(traits_of(info.scheme.weight), code);
  double scale = packed.at<float>(sections.channel_scales + channel * sizeof(float));
  const std::size_t zero_point_at = record + zero_point_offset(format, slot, channel % 64);
  double zero_point = is_integer(info.scheme.weight) ? 1 << (bits - 1) : 0;
  if (has_two_levels(format)) {
    const auto product = [&](int is_minimum) {
      return scale * find_product(packed, record, format, slot, channel % 64, is_minimum);
    };
    return format.has_minimums ? value * product(0) + product(1)
                               : (value - zero_point) * product(0);
  }
  if (format.zero_point == layout::Element::kUInt8) {
    zero_point = packed.at<std::uint8_t>(zero_point_at);
  } else if (format.zero_point != layout::Element::kNone) {
    zero_point = load_scale(&packed.bytes.at(zero_point_at), info.scale_type, 0);
  }
  const double minimum = std::ldexp(zero_point * scale, -top_scale_exponent(format.scale));
  if (format.scale != layout::Element::kNone) {
    const std::size_t scale_at = record + scale_offset(format, slot, channel % 64);
    scale *= std::ldexp(double{load_scale(&packed.bytes.at(scale_at), info.scale_type, 0)},
                        -top_scale_exponent(format.scale));
  }
  return format.has_minimums ? value * scale + minimum : (value - zero_point) * scale;
}

std::vector<QuantizedWeight> sample_weights() {
  std::vector<QuantizedWeight> weights;
  for (const FloatType type : testing_support::kFloatTypes) {
    for (const char* scheme : {"w4a16",
                               "w4a16-zp",
                               "w4a16-g16",
                               "w4a16-g32-zp",
                               "w4a16-g96",
                               "w4a16-g128",
                               "w4a16-g256-zp",
                               "w4a16-g24-zp",
                               "w4a16-g7",
                               "w2a16-g32",
                               "w3a16-g64-zp",
                               "w3a16-fzp",
                               "w8a16-g128",
                               "w8a16-g32-fzp",
                               "wfp8a16-t",
                               "wfp8a16-b128x128",
                               "nvfp4",
                               "mxfp4",
                               "w4a8",
                               "w3a8-g16",
                               "w4a4-g24-zp",
                               "w4a8-zp-azp",
                               "w8a8-as-azp",
                               "w8a8-g128",
                               "w8a8-g32",
                               "w4afp8-g128",
                               "w2afp8",
                               "wfp8afp8-as",
                               "wfp8afp8-b128x128-ag128",
                               "w4a16-g128-2of4",
                               "w3a16-g16-2of4",
                               "w8a16-g24-zp-2of4",
                               "wfp8a16-2of4",
                               "w4a8-g32-zp-2of4",
                               "w4afp8-2of4",
                               "w8a8-azp-2of4",
                               "wfp8afp8-2of4"}) {
      weights.push_back(random_weight(scheme, 67, 300, type));
    }
    for (const char* scheme :
         {"w5a16-g32", "w6a16-g24-zp", "w5a8-g128", "w6a8-zp-azp", "w3afp8-g128", "w2a8-azp",
          "w6a16-2of4", "w5a8-2of4", "w2a8-g32-2of4", "nf4", "wiq4a16", "wbfp4a8-g32-2of4",
          "w4a16-g32-min", "w3a16-min", "w8a8-g24-min"}) {
      weights.push_back(random_weight(scheme, 67, 300, type));
    }
    weights.push_back(random_weight("w4a16-g32-zp", 130, 232, type, /*indexed_groups=*/11));
    weights.push_back(random_weight("w4a16-g128", 1, 17, type));
  }
  for (const char* scheme : {"w2a16-g16-min-k4", "w3a16-g16-k8", "w4a8-g32-min-k8",
                             "w5a16-g16-min-k8", "w6a16-g16-k8", "wiq4a16-g32-k8"}) {
    weights.push_back(random_weight(scheme, 67, 512));
  }
  for (QuantizedWeight& weight : weights) {
    std::ranges::fill(weight.input_scale, 0.3F);
    std::ranges::fill(weight.input_zero_point, -5);
  }
  return weights;
}

TEST(GpuLayout, EachLaneFindsItsWeights) {
  for (const QuantizedWeight& weight : sample_weights()) {
    const PackedForGpu packed(weight);
    const cuda::Sections sections(packed.layout);
    std::vector<double> found(weight.codes.size(), NAN);
    for (int position = 0; position < sections.positions; ++position) {
      const int column = packed.layout.gathers
                             ? packed.at<int>(sections.source_columns + position * sizeof(int))
                             : position;
      for (int channel = 0; channel < weight.info.n && column >= 0; ++channel) {
        found.at(channel * weight.info.k + column) = decode_as_a_lane(packed, channel, position);
      }
    }
    // A second level of scales is rounded to float32: here once, and once in the definition.
    const double tolerance = weight.info.channel_scales == ChannelScales::kNone ? 0 : 0x1p-23;
    EXPECT_TRUE(std::ranges::equal(found, testing_support::exact_values(weight),
                                   [&](double value, double exact) {
                                     return std::abs(value - exact) <= tolerance * std::abs(exact);
                                   }))
        << to_string(packed.layout);
  }
}

TEST(GpuLayout, ChannelsHaveTheirLargestWeightOrTheirSum) {
  int checked = 0;
  for (const QuantizedWeight& weight : sample_weights()) {
    const PackedForGpu packed(weight);
    const cuda::Sections sections(packed.layout);
    if (!can_fold(sections.format) && !sections.has_weight_sums()) continue;
    ++checked;
    const std::vector<double> values = testing_support::exact_values(weight);
    for (int channel = 0; channel < weight.info.n; ++channel) {
      const auto row = std::span(values).subspan(channel * weight.info.k, weight.info.k);
      const double scale = packed.at<float>(sections.channel_scales + channel * sizeof(float));
      const std::size_t extra = sections.channel_extras + channel * sizeof(float);
      const auto [low, high] = std::ranges::minmax(row);
      if (sections.has_weight_sums()) {
        EXPECT_EQ(packed.at<int>(extra) * scale,
                  std::accumulate(row.begin(), row.end(), 0.0) * widening_factor(sections.format));
      } else {
        EXPECT_FLOAT_EQ(packed.at<float>(extra), std::max(-low, high) / scale);
      }
    }
  }
  EXPECT_GT(checked, 0);
}

layout::u32 traits_of(const PackedForGpu& packed, std::int64_t strip) {
  return packed.at<layout::u32>(cuda::Sections(packed.layout).strip_traits + 4 * strip);
}

// The furthest that a kernel's folding moves a weight of the strip, in steps of its own group.
double furthest_fold(const QuantizedWeight& weight, std::int64_t strip) {
  const WeightInfo& info = weight.info;
  const std::vector<double> values = testing_support::exact_values(weight);
  double furthest = 0;
  for (std::int64_t row = 64 * strip; row < 64 * (strip + 1); ++row) {
    const auto exact = std::span(values).subspan(row * info.k, info.k);
    const auto [low, high] = std::ranges::minmax(exact);
    const double unit = std::max(-low, high) / 127;
    for (std::int64_t column = 0; column < info.k; ++column) {
      const std::int64_t group = row * info.groups + column / info.scheme.group_size;
      const double step = load_scale(weight.scales.data(), info.scale_type, group);
      const double folded = std::round(exact[column] / step * std::round(16 * step / unit) / 16);
      furthest = std::max(furthest, std::abs((folded * unit - exact[column]) / step));
    }
  }
  return furthest;
}

TEST(GpuLayout, AStripFoldsOnlyIfNoWeightMovesByAQuarterOfItsStep) {
  constexpr std::int64_t kStrips = 12;
  constexpr std::int64_t kColumns = 256;
  std::vector<float> values = testing_support::normal_values(64 * kStrips * kColumns, 3);
  // Each strip has one weight that stands out further than the last strip's.
  for (std::int64_t strip = 1; strip < kStrips; ++strip) {
    values.at((64 * strip + 5 * strip) * kColumns + 9) =
        3 * std::pow(1.5F, static_cast<float>(strip));
  }
  for (const char* scheme : {"w4a8-g128", "w4a8-g64", "w4a8-g128-zp", "w3a8-g32"}) {
    const QuantizedWeight weight =
        quantize({values.data(), FloatType::kFloat32, 64 * kStrips, kColumns, kColumns},
                 Scheme::parse(scheme));
    const PackedForGpu packed(weight);
    EXPECT_TRUE(traits_of(packed, 0) & layout::kFoldsClosely) << scheme;
    EXPECT_GT(furthest_fold(weight, kStrips - 1), 0.25) << scheme;
    for (std::int64_t strip = 0; strip < kStrips; ++strip) {
      if ((traits_of(packed, strip) & layout::kFoldsClosely) == 0) continue;
      EXPECT_LT(furthest_fold(weight, strip), 0.25) << scheme << ", strip " << strip;
    }
  }
}

TEST(GpuLayout, EveryStripSaysWhetherAllStripsShareTheirScales) {
  const auto traits_if = [](auto differs) {
    QuantizedWeight weight = random_weight("wfp8afp8-g128-ag128", 200, 256, FloatType::kFloat32);
    for (int row = 0; row < 200; ++row) {
      const int strip = row / 64;
      store_float(weight.scales.data(), FloatType::kFloat32, 2L * row, static_cast<float>(strip));
      store_float(weight.scales.data(), FloatType::kFloat32, 2L * row + 1, differs(row) ? 9 : 5);
    }
    const PackedForGpu packed(weight);
    EXPECT_EQ(traits_of(packed, 0), traits_of(packed, 3));
    return traits_of(packed, 0);
  };
  EXPECT_EQ(traits_if([](int) { return false; }),
            layout::kScalesAreShared | layout::kScalesAlternate);
  EXPECT_EQ(traits_if([](int row) { return row / 64 == 1 && row % 2 == 1; }),
            layout::kScalesAlternate);
  EXPECT_EQ(traits_if([](int row) { return row == 191; }), 0);
}

TEST(GpuLayout, CommonSchemesReachTheEightBitTensorCores) {
  const auto x_bytes_of = [](const char* scheme) {
    const PackedForGpu packed(random_weight(scheme, 2, 300, FloatType::kBFloat16));
    return x_bytes(cuda::Sections(packed.layout).format.code);
  };
  for (const char* scheme :
       {"w4a8", "w4a8-g32-zp", "w4a4", "w8a8-azp", "w8a8-g128", "wfp8afp8", "w4afp8-g128",
        "wfp8afp8-b128x128-ag128", "w2a8-g32", "w3afp8-g128", "w5a8-g128", "w6a8-zp"}) {
    EXPECT_EQ(x_bytes_of(scheme), 1) << scheme;
  }
  for (const char* scheme : {"w8a8-zp", "w4a8-fzp", "w4a8-g128-azp", "w8afp8", "w4afp8-g32"}) {
    EXPECT_EQ(x_bytes_of(scheme), 2) << scheme;
  }
}

TEST(GpuLayout, UnpackingLosesNothing) {
  for (QuantizedWeight& weight : sample_weights()) {
    // The ends of the scales' range, side by side in one channel.
    if (size_of(weight.info.scale_type) > 1 && !has_superblocks(weight.info.scheme) &&
        weight.info.scheme.zero_points != ZeroPoints::kFloat) {
      const FloatType type = float_type_of(weight.info.scale_type);
      const auto smallest = static_cast<float>(testing_support::smallest_positive(type));
      const float largest = type == FloatType::kFloat16 ? 65504 : 0x1.8p119F;
      store_float(weight.scales.data(), type, 0, -smallest);
      if (weight.info.groups > 1) store_float(weight.scales.data(), type, 1, largest);
    }
    const PackedForGpu packed(weight);
    QuantizedWeight restored(weight.info);
    unpack({packed.layout, packed.bytes}, restored.buffers());
    EXPECT_TRUE(restored == weight) << to_string(packed.layout);
  }
}

TEST(GpuLayout, RefusesAScaleThatTheEpilogueCouldNotApply) {
  QuantizedWeight weight = random_weight("w4a16-g32", 70, 64, FloatType::kBFloat16);
  store_float(weight.scales.data(), FloatType::kBFloat16, 131, -0x1p120F);
  EXPECT_TRUE(testing_support::refuses([&] { PackedForGpu{weight}; }, {"2^120", "row 65"}));
}

}  // namespace
}  // namespace needlefish
