// Checkpoint tensors, against each format's definition read one bit at a time.
#include "needlefish/formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/errors.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

struct Encoded {
  Encoded(const StoredLayout& layout, const QuantizedWeight& weight)
      : shapes(stored_shapes(layout, weight.info)),
        codes(shapes.codes.bytes()),
        scales(shapes.scales.bytes()),
        zero_points(shapes.zero_points.bytes()),
        group_index(shapes.group_index.bytes()),
        channel_scales(shapes.channel_scales.bytes()),
        input_scale(shapes.input_scale.bytes()),
        input_zero_point(shapes.input_zero_point.bytes()) {
    encode(layout, weight.view(), arrays<StoredBuffers>(), threads(3));
  }

  template <typename Arrays = StoredView>
  [[nodiscard]] Arrays arrays() const {
    return {codes.bytes(),           scales.bytes(),         zero_points.bytes(),
            group_index.bytes(),     channel_scales.bytes(), input_scale.bytes(),
            input_zero_point.bytes()};
  }

  // The code at [n, k].
  [[nodiscard]] int code(const StoredLayout& layout, int bits, std::int64_t n,
                         std::int64_t k) const {
    constexpr std::array kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};
    int value = 0;
    for (int bit = 0; bit < bits; ++bit) {
      std::int64_t position = k * bits + bit;
      if (layout.ten_codes_a_word) position = k / 10 * 32 + k % 10 * 3 + bit;
      if (layout.format == Format::kAwq) position = n / 8 * 32 + kAwqNibble.at(n % 8) * 4 + bit;
      std::int64_t word = position / 32 * shapes.codes.columns + n;
      if (layout.format == Format::kWords) word = n * shapes.codes.columns + position / 32;
      if (layout.format == Format::kAwq) word = k * shapes.codes.columns + position / 32;
      const std::byte byte = codes.bytes()[4 * word + position % 32 / 8];
      value |= (std::to_integer<int>(byte) >> (position % 8) & 1) << bit;
    }
    return value;
  }

  Stored<StoredShape> shapes;
  GuardedBytes codes, scales, zero_points, group_index, channel_scales, input_scale,
      input_zero_point;
};

void expect_round_trip(const StoredLayout& layout, const QuantizedWeight& weight) {
  const WeightInfo& info = weight.info;
  SCOPED_TRACE(concatenate(static_cast<int>(layout.format), " ", info.scheme, " K = ", info.k));
  const Encoded encoded(layout, weight);
  QuantizedWeight decoded(info);
  decode(layout, info, encoded.arrays(), decoded.buffers(), threads(2));
  EXPECT_TRUE(decoded == weight);
  if (layout.format == Format::kBytes || layout.format == Format::kQqq) return;
  for (std::int64_t i = 0; i < info.n * info.k; ++i) {
    const int stored = encoded.code(layout, code_bits(info.scheme.weight), i / info.k, i % info.k);
    ASSERT_EQ(stored, weight.codes[i]) << "at " << i;
  }
}

TEST(Formats, IntegersAcrossSeveralTiles) {
  for (const char* scheme :
       {"w2a16-g64-zp", "w3a16-g16-zp", "w4a16-zp", "w8a16-g128-zp", "w3a16"}) {
    for (const Format format : {Format::kGptq, Format::kGptqV2, Format::kWords, Format::kBytes}) {
      expect_round_trip({format}, random_weight(scheme, 352, 672));
    }
    for (const std::int64_t k : {1, 37, 321}) {
      expect_round_trip({Format::kWords}, random_weight(scheme, 33, k, FloatType::kFloat32));
      expect_round_trip({.byte_zero_points = true}, random_weight(scheme, 1, k));
    }
  }
  expect_round_trip({.ten_codes_a_word = true}, random_weight("w3a16-g16-zp", 333, 651));
  expect_round_trip({Format::kAwq}, random_weight("w4a16-g16-zp", 328, 48));
  expect_round_trip({Format::kGptq}, random_weight("w4a16-g16", 8, 48, FloatType::kBFloat16, 3));
}

TEST(Formats, SmallFloats) {
  for (const char* scheme : {"wfp8a16", "wfp8a16-g32", "nvfp4", "mxfp4"}) {
    expect_round_trip({Format::kBytes}, random_weight(scheme, 17, 70));
  }
  QuantizedWeight nvfp4 =
      random_weight("nvfp4", 17, 64, FloatType::kFloat16, 0, ChannelScales::kDivide);
  EXPECT_TRUE(refuses([&] { Encoded({Format::kBytes}, nvfp4); }, {"channel scales", "row 1"}));
  std::ranges::fill(nvfp4.channel_scales, 3.0F);
  expect_round_trip({Format::kBytes}, nvfp4);
}

TEST(Formats, StaticActivations) {
  QuantizedWeight weight = random_weight("w8a8-as-azp", 5, 40);
  weight.input_scale = {0.3F};
  weight.input_zero_point = {-128};
  expect_round_trip({Format::kBytes}, weight);
  expect_round_trip({Format::kWords}, weight);
}

// Each tile has 1024 fields, and a field's place in its word picks one of a thread's elements.
void expect_qqq_tiles(const QuantizedWeight& weight, const std::array<int, 8>& elements, int flip) {
  const Encoded encoded({Format::kQqq}, weight);
  const std::int64_t row_fields = 16 * weight.info.n;
  for (std::int64_t i = 0; i < weight.info.n * weight.info.k; ++i) {
    const std::int64_t field = i % row_fields;
    const std::int64_t thread = field / 32 % 32;
    const int element = elements.at(field % 8);
    const std::int64_t n = field / 1024 * 64 + field / 8 % 4 * 16 + thread / 4 + element / 4 * 8;
    const std::int64_t k = i / row_fields * 16 + thread % 4 * 4 + element % 4;
    const int stored = std::to_integer<int>(encoded.codes.bytes()[i / 2]) >> i % 2 * 4 & 15;
    ASSERT_EQ(stored ^ flip, weight.codes[n * weight.info.k + k]) << "at " << i;
  }
}

TEST(Formats, Qqq) {
  const QuantizedWeight grouped =
      random_weight("w4a8-g128", 192, 384, FloatType::kFloat16, 0, ChannelScales::kMultiply);
  expect_round_trip({Format::kQqq}, grouped);
  expect_qqq_tiles(grouped, {0, 2, 4, 6, 1, 3, 5, 7}, 0);

  QuantizedWeight by_channel = random_weight("w4a8", 192, 48, FloatType::kFloat32);
  const auto fill_scales = [&](float scale) {
    for (std::size_t i = 0; i < by_channel.scales.size(); i += sizeof scale) {
      std::memcpy(&by_channel.scales[i], &scale, sizeof scale);
      scale *= 1.01F;
    }
  };
  fill_scales(0.01F);
  expect_round_trip({Format::kQqq}, by_channel);
  expect_qqq_tiles(by_channel, {4, 0, 5, 1, 6, 2, 7, 3}, 8);
  fill_scales(0x1.000002p-126F);
  EXPECT_TRUE(refuses([&] { Encoded({Format::kQqq}, by_channel); }, {"must be exact"}));
}

TEST(Formats, EverySizeIsChecked) {
  const StoredLayout layout{Format::kGptq};
  QuantizedWeight weight = random_weight("w4a16-g16-zp", 8, 48, FloatType::kFloat16, 3);
  const Encoded encoded(layout, weight);
  const auto shortened = [&]<typename Arrays>(Arrays arrays, int which) {
    auto& array =
        *std::array{&arrays.codes, &arrays.scales, &arrays.zero_points, &arrays.group_index}.at(
            which);
    array = array.subspan(1);
    return arrays;
  };
  for (int which = 0; which < 4; ++which) {
    const auto view = shortened(encoded.arrays(), which);
    const auto buffers = shortened(encoded.arrays<StoredBuffers>(), which);
    EXPECT_TRUE(refuses([&] { decode(layout, weight.info, view, weight.buffers()); },
                        {"decode: the stored", "bytes"}));
    EXPECT_TRUE(refuses([&] { encode(layout, weight.view(), buffers); }, {"encode: the stored"}));
  }
  EXPECT_TRUE(refuses([&] { decode(layout, weight.info, encoded.arrays(), {}); }, {"codes"}));
}

TEST(Formats, ShapesThatAFormatCannotHoldAreRefused) {
  const auto refused = [](Format format, const char* scheme, int n, int k, const char* rule) {
    return refuses([&] { stored_shapes({format}, random_weight(scheme, n, k).info); }, {rule});
  };
  EXPECT_TRUE(refused(Format::kGptq, "w3a16", 16, 32, "N = 16"));
  EXPECT_TRUE(refused(Format::kGptq, "w4a16", 8, 12, "K = 12"));
  EXPECT_TRUE(refused(Format::kGptq, "w4a16-t", 8, 8, "each channel or group"));
  EXPECT_TRUE(refused(Format::kAwq, "w4a16-g32", 8, 48, "divides K = 48"));
  EXPECT_TRUE(refused(Format::kWords, "wfp8a16", 8, 8, "holds integers"));
  EXPECT_TRUE(refused(Format::kBytes, "mxfp4", 8, 33, "must be even"));
  EXPECT_TRUE(refused(Format::kGptq, "w4a8", 8, 8, "no quantised activations"));
  EXPECT_TRUE(refused(Format::kQqq, "w4a8-g64", 64, 128, "got w4a8-g64"));
  EXPECT_TRUE(refused(Format::kQqq, "w4a8", 32, 128, "got 32 and 128"));
  EXPECT_TRUE(refused(Format::kQqq, "w4a8-g128", 64, 192, "got 64 and 192"));
  EXPECT_TRUE(refused(Format::kQqq, "w4a8-g128", 64, 256, "times channel scales"));
}

}  // namespace
}  // namespace needlefish
