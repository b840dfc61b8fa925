// Names, float conversions, bit packing and threads.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string>

#include "core/bit_packing.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "needlefish/linear.h"
#include "needlefish/scheme.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

TEST(Scheme, ParsesEachOption) {
  EXPECT_EQ(Scheme::parse("w4a16"), Scheme{});
  EXPECT_EQ(Scheme::parse("w4a16-g128"), Scheme{.group_size = 128});
  EXPECT_EQ(Scheme::parse("w4a16-zp"), Scheme{.zero_points = ZeroPoints::kInteger});
  EXPECT_EQ(Scheme::parse("w4a16-g7-zp"),
            (Scheme{.group_size = 7, .zero_points = ZeroPoints::kInteger}));
  EXPECT_EQ(Scheme::parse("w8a16-t-fzp"), (Scheme{.weight = WeightElement::kInt8,
                                                  .zero_points = ZeroPoints::kFloat,
                                                  .per_tensor = true}));
  EXPECT_EQ(Scheme::parse("wfp8a16-b64x128"),
            (Scheme{.weight = WeightElement::kFp8, .group_size = 128, .block_rows = 64}));
  EXPECT_EQ(Scheme::parse("nvfp4"), kNvfp4);
  EXPECT_EQ(Scheme::parse("mxfp4"), kMxfp4);
  for (const char* text :
       {"w4a16", "w4a16-g1", "w4a16-zp", "w4a16-g16777216-zp", "w2a16-fzp", "w3a16-b1x2-zp",
        "w8a16-t-zp", "wfp8a16-g16", "nvfp4", "mxfp4", "w16a16"}) {
    EXPECT_EQ(to_string(Scheme::parse(text)), text);
  }
}

TEST(Scheme, RefusesEveryOtherSpellingAndQuotesIt) {
  for (const char* text : {"",
                           "w4",
                           "w7a16",
                           "w4a2",
                           "w16a8",
                           "w16a16-g32",
                           "wfp4a16",
                           "nvfp4-g16",
                           "w4a16-t-g32",
                           "w4a16-g32-t",
                           "w4a16-b128",
                           "w4a16-b128x",
                           "w4a16-bx128",
                           "w4a16-b0x8",
                           "w4a16-zp-fzp",
                           "W4A16",
                           " w4a16",
                           "w4a16-",
                           "w4a160",
                           "-zp",
                           "w4a16-g",
                           "w4a16-g0",
                           "w4a16-g-1",
                           "w4a16-g+8",
                           "w4a16-g032",
                           "w4a16-g32x",
                           "w4a16-g16777217",
                           "w4a16-g99999999999999999999",
                           "w4a16-zp-g32",
                           "w4a16-g32-g32",
                           "w4a16-zp-zp",
                           "w4a16-2of4-g32"}) {
    EXPECT_TRUE(refuses([&] { Scheme::parse(text); }, {"scheme: ", concatenate("\"", text, "\"")}));
  }
}

TEST(Scheme, RefusesOptionsThatExcludeEachOther) {
  EXPECT_TRUE(refuses([] { Scheme::parse("wfp8a16-zp"); }, {"need integer", "got wfp8a16-zp"}));
  const auto with = [](Scheme scheme, ScaleType scale_type = ScaleType::kFloat16) {
    return [=] { validate(WeightInfo{scheme, scale_type, 1, 1, 1}); };
  };
  EXPECT_TRUE(refuses(with({.weight = WeightElement::kFp4}), {"nvfp4 or mxfp4, got wfp4a16"}));
  EXPECT_TRUE(refuses(with({.group_size = 8, .per_tensor = true}), {"got w4a16-g8-t"}));
  EXPECT_TRUE(refuses(with({.block_rows = 8}), {"group size", "got 0"}));
  EXPECT_TRUE(refuses(with({.group_size = 8, .block_rows = -1}), {"height", "got -1"}));
  EXPECT_TRUE(refuses(with(kNvfp4), {"must be float8_e4m3fn, got float16"}));
  EXPECT_TRUE(refuses(with(kMxfp4, ScaleType::kFloat8E4M3), {"must be float8_e8m0fnu"}));
  EXPECT_TRUE(refuses(with({}, ScaleType::kFloat8E8M0), {"bfloat16, got float8_e8m0fnu"}));
}

// The tests of decoding run on the schemes of that list.
TEST(Elements, EachQuantizedOneIsAmongTheDecoderSchemes) {
  for (const WeightElement element : kWeightElements) {
    const auto has_it = [=](const char* text) { return Scheme::parse(text).weight == element; };
    EXPECT_EQ(std::ranges::any_of(kDecoderSchemes, has_it), element != WeightElement::kFloat)
        << traits_of(element).spelling;
  }
}

TEST(Errors, ShowHostileTextAsShortAscii) {
  EXPECT_EQ(to_string(Quoted{std::string_view("a\0\n\xFF", 4)}), R"("a\x00\x0a\xff")");
  EXPECT_LT(to_string(Quoted{std::string(100000, 'w')}).size(), 128U);
}

TEST(Activation, Parses) {
  EXPECT_EQ(parse_activation("none"), Activation::kNone);
  EXPECT_EQ(parse_activation("relu"), Activation::kRelu);
  EXPECT_EQ(parse_activation("silu"), Activation::kSilu);
  EXPECT_EQ(parse_activation("gelu"), Activation::kGelu);
  EXPECT_TRUE(refuses([] { parse_activation("tanh"); }, {"relu, silu, gelu", "\"tanh\""}));
}

// Every value widens to what its fields say, and every boundary between neighbours rounds rightly.
void check_format(float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float),
                  int fraction_bits) {
  const int one = 1 << fraction_bits;
  const int bias = (0x7FFF >> fraction_bits) / 2;
  const int infinity = 0x8000 - one;
  const auto value_of = [&](int bits) {
    const int exponent = bits / one;
    return std::ldexp(bits % one + (exponent == 0 ? 0 : one),
                      std::max(exponent, 1) - bias - fraction_bits);
  };
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const int sign : {0, 0x8000}) {
    const float direction = sign == 0 ? 1 : -1;
    for (int bits = 0; bits < infinity; ++bits) {
      ASSERT_EQ(widen(sign | bits), direction * value_of(bits));
      ASSERT_EQ(narrow(widen(sign | bits)), sign | bits);
      const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
      ASSERT_EQ(narrow(direction * std::nextafter(tie, 0.0F)), sign | bits);
      ASSERT_EQ(narrow(direction * tie), sign | (bits + bits % 2));
      ASSERT_EQ(narrow(direction * std::nextafter(tie, kInfinity)), sign | (bits + 1));
    }
    EXPECT_EQ(widen(sign | infinity), direction * kInfinity);
    EXPECT_EQ(narrow(direction * kInfinity), sign | infinity);
    EXPECT_EQ(narrow(direction * std::numeric_limits<float>::max()), sign | infinity);
  }
  for (const std::uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(nan)))));
  }
}

TEST(FloatBits, Float16IsExhaustivelyRight) {
  check_format(float16_to_float, float_to_float16, 10);
}

TEST(FloatBits, BFloat16IsExhaustivelyRight) {
  check_format(bfloat16_to_float, float_to_bfloat16, 7);
}

void check_small_float(WeightElement element, std::uint8_t (*narrow)(float), int largest) {
  for (const int sign : {0, 1 << (code_bits(element) - 1)}) {
    for (int code = sign; code <= sign + largest; ++code) {
      const auto value = static_cast<float>(value_of_code(element, code));
      ASSERT_EQ(code_value(traits_of(element), code), value);
      ASSERT_EQ(narrow(value), code);
      const int next = std::min(code + 1, sign + largest);
      const auto tie = static_cast<float>((value + value_of_code(element, next)) / 2);
      ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), code);
      ASSERT_EQ(narrow(tie), code % 2 == 0 ? code : next);
      ASSERT_EQ(narrow(std::nextafter(tie, 2 * tie)), next);
    }
    EXPECT_EQ(narrow((sign == 0 ? 1.0F : -1.0F) * std::numeric_limits<float>::max()),
              sign + largest);
  }
}

TEST(FloatBits, SmallFloatsAreExhaustivelyRight) {
  check_small_float(WeightElement::kFp8, [](float value) { return float_to_e4m3(value); }, 0x7E);
  check_small_float(WeightElement::kFp4, [](float value) { return float_to_e2m1(value); }, 0x7);
  for (int bits = 0; bits < 0xFF; ++bits) {
    ASSERT_EQ(e8m0_to_float(bits), std::ldexp(1.0, bits - 127));
    ASSERT_EQ(float_to_e8m0(e8m0_to_float(bits)), bits);
  }
  for (const float nan : {e4m3_to_float(0x7F), e4m3_to_float(0xFF), e8m0_to_float(0xFF)}) {
    EXPECT_TRUE(std::isnan(nan));
  }
}

// State dicts hold this form, so it can never change.
TEST(BitPacking, PutsTheFirstCodeInTheLowBitsAndStartsEachRowOnAByte) {
  const std::vector<std::uint8_t> codes = {1, 2, 3, 15, 0, 14};
  std::vector<std::uint8_t> bits(4, 0xFF);
  pack_bits(WeightElement::kInt4, 3, codes, bits);
  EXPECT_EQ(bits, (std::vector<std::uint8_t>{0x21, 0x03, 0x0F, 0x0E}));
}

TEST(BitPacking, WritesEachRowAsOneStreamOfBitsAndReadsItBack) {
  for (const char* scheme : {"w2a16", "w3a16", "w4a16", "w8a16", "wfp8a16", "mxfp4"}) {
    const WeightElement element = Scheme::parse(scheme).weight;
    const int width = code_bits(element);
    for (const std::int64_t columns : {1, 2, 7, 8, 15, 17, 128, 333}) {
      const std::vector<std::uint8_t> codes = random_weight(scheme, 7, columns).codes;
      const std::int64_t row_bytes = bit_packed_row_bytes(element, columns);
      std::vector<std::uint8_t> expected(7 * row_bytes);
      for (std::int64_t i = 0; i < 7 * columns * width; ++i) {
        const std::int64_t bit = i % (columns * width);
        expected[i / width / columns * row_bytes + bit / 8] |= (codes[i / width] >> i % width & 1)
                                                               << bit % 8;
      }
      std::vector<std::uint8_t> bits(expected.size(), 0xFF);
      std::vector<std::uint8_t> restored(codes.size(), 0xFF);
      pack_bits(element, columns, codes, bits, threads(3));
      unpack_bits(element, columns, bits, restored, threads(2));
      EXPECT_EQ(bits, expected) << scheme << " " << columns;
      EXPECT_EQ(restored, codes) << scheme << " " << columns;
    }
  }
}

TEST(BitPacking, RefusesWrongSizesAndWideCodes) {
  constexpr WeightElement kInt4 = WeightElement::kInt4;
  std::vector<std::uint8_t> codes = {1, 2, 3, 4, 16, 6};
  std::vector<std::uint8_t> bits(4);
  EXPECT_TRUE(refuses([&] { pack_bits(kInt4, 3, codes, bits); }, {"got 16 at row 1, column 1"}));
  EXPECT_TRUE(refuses([&] { pack_bits(kInt4, 4, codes, bits); }, {"rows of 4", "got 6"}));
  EXPECT_TRUE(refuses([&] { unpack_bits(kInt4, 2, bits, codes); }, {"[3, 1]", "got 4"}));
  EXPECT_TRUE(refuses([&] { unpack_bits(kInt4, 0, bits, codes); }, {"columns", "got 0"}));
}

TEST(RunParallel, RethrowsTheEarliestFailure) {
  const ParallelFor backwards = [](std::int64_t count, const RangeTask& task) {
    for (std::int64_t i = count; i > 0; --i) task(i - 1, i);
  };
  const RangeTask fails_from_three = [](std::int64_t begin, std::int64_t) {
    require(begin < 3, "failed at ", begin);
  };
  for (const ParallelFor& parallel_for : {backwards, threads(8)}) {
    EXPECT_TRUE(refuses([&] { run_parallel(parallel_for, 8, fails_from_three); }, {"failed at 3"}));
  }
}

}  // namespace
}  // namespace needlefish
