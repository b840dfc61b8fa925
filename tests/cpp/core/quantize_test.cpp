// Validating, making and expanding portable weights.
#include "needlefish/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/checks.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/scales.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

QuantizedWeight quantize_row(const std::vector<float>& row, FloatType type, const char* scheme) {
  const GuardedBytes data(to_bytes(row, type));
  return quantize({data.data(), type, 1, std::ssize(row), 0, 1}, Scheme::parse(scheme));
}

std::vector<float> dequantized(const QuantizedWeight& weight, FloatType type) {
  const GuardedBytes out(weight.codes.size() * size_of(type));
  dequantize(weight.view(), type, out.bytes(), threads(3));
  std::vector<float> values(weight.codes.size());
  load_floats(out.data(), type, 0, 1, values);
  return values;
}

TEST(Validate, RefusesSizesPastTheLimitsBeforeAllocating) {
  const auto make = [](const char* scheme, std::int64_t n, std::int64_t k, std::int64_t groups,
                       bool indexed = false) {
    return [=] {
      const QuantizedWeight weight(
          {Scheme::parse(scheme), ScaleType::kFloat16, n, k, groups, indexed});
    };
  };
  EXPECT_TRUE(refuses(make("w4a16", 0, 8, 1), {"N must be from 1 to 16777216, got 0"}));
  EXPECT_TRUE(refuses(make("w4a16", 8, -1, 1), {"K must be", "got -1"}));
  EXPECT_TRUE(refuses(make("w4a16", 8, kMaxDimension + 1, 1), {"K must be", "got 16777217"}));
  EXPECT_TRUE(refuses(make("w4a16", kMaxDimension, kMaxDimension, 1), {"N * K"}));
  EXPECT_TRUE(refuses(make("w4a16-g8", kMaxDimension, 8, kMaxDimension, true), {"N * G"}));
  EXPECT_TRUE(refuses(make("w4a16-g8", 8, 8, 0, true), {"G must be", "got 0"}));
  EXPECT_TRUE(refuses(make("w4a16-g32", 8, 65, 2), {"needs G = 3", "got 2"}));
  EXPECT_TRUE(refuses(make("w4a16", 8, 65, 2, true), {"needs G = 1", "got 2"}));
}

TEST(Validate, NamesTheBadArrayAndElement) {
  const auto after = [](void (*damage)(QuantizedWeight&)) {
    return [=] {
      QuantizedWeight weight = random_weight("w4a16-g8-zp", 5, 40, FloatType::kFloat16, 6);
      damage(weight);
      validate(weight.view(), threads(2));
    };
  };
  EXPECT_NO_THROW(after([](QuantizedWeight&) {})());
  EXPECT_TRUE(refuses(after([](auto& w) { w.codes.pop_back(); }), {"codes", "[5, 40]", "199"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.scales.resize(30); }), {"scales", "[5, 6]", "30"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.zero_points.clear(); }), {"needs zero_points"}));
  EXPECT_TRUE(
      refuses(after([](auto& w) { w.info.scheme.zero_points = ZeroPoints::kNone; }), {"has -zp"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.group_index.clear(); }), {"K = 40", "got 0"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.codes[199] = 16; }), {"16 at row 4, column 39"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.zero_points[7] = 255; }),
                      {"zero_points", "255 at row 1, column 1"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.group_index[3] = 6; }), {"got 6 at column 3"}));
  EXPECT_TRUE(refuses(after([](auto& w) { w.group_index[3] = -1; }), {"got -1 at column 3"}));
  EXPECT_TRUE(refuses(
      after([](auto& w) { store_scale(w.scales.data(), w.info.scale_type, 13, kInfinity); }),
      {"scales must be finite, got inf at row 2, column 1"}));
}

TEST(Dequantize, RoundsTheExactProductToNearest) {
  for (const FloatType scale_type : kFloatTypes) {
    for (const QuantizedWeight& weight : {random_weight("w4a16", 5, 33, scale_type),
                                          random_weight("w4a16-g24-zp", 7, 100, scale_type),
                                          random_weight("w4a16-g8-zp", 7, 100, scale_type, 20)}) {
      const std::vector<double> exact = exact_values(weight);
      for (const FloatType type : kFloatTypes) {
        const std::vector<float> values = dequantized(weight, type);
        for (std::size_t i = 0; i < exact.size(); ++i) {
          const double binade = exact[i] == 0 ? 0 : std::ldexp(1, std::ilogb(exact[i]));
          ASSERT_NEAR(values[i], exact[i],
                      std::max(binade * unit_roundoff(type), smallest_positive(type) / 2));
        }
      }
    }
  }
}

TEST(Dequantize, TakesEverySchemeAndChannelScale) {
  for (const char* scheme : kDecoderSchemes) {
    for (const ChannelScales use : kChannelScales) {
      const QuantizedWeight weight = random_weight(scheme, 9, 100, FloatType::kFloat16, 0, use);
      const std::vector<double> exact = exact_values(weight);
      EXPECT_EQ(dequantized(weight, FloatType::kFloat32),
                std::vector<float>(exact.begin(), exact.end()))
          << scheme;
    }
  }
}

TEST(Dequantize, LetsAZeroPointTooSmallForDoubleBreakATie) {
  // 3 * (1 + 2^-23) lies halfway between two floats.
  QuantizedWeight weight({Scheme::parse("w4a16-g1-fzp"), ScaleType::kFloat32, 1, 3, 3});
  weight.codes = {3, 3, 3};
  weight.scales = to_bytes(std::vector(3, 1 + 0x1p-23F), FloatType::kFloat32);
  store_floats(weight.zero_points.data(), FloatType::kFloat32, 0,
               std::array{0x1p-80F, 0.0F, -0x1p-80F});
  EXPECT_EQ(dequantized(weight, FloatType::kFloat32),
            (std::vector{3 + 0x1p-22F, 3 + 0x1p-21F, 3 + 0x1p-21F}));
}

TEST(Dequantize, DoesNotRoundTwice) {
  // Products that lie just beside a tie between two float16s, and round onto it in float.
  int cases = 0;
  for (int i = 0; i < 256; ++i) {
    const double tie = 1 + (2 * i + 1) * 0x1p-11;
    const auto scale = static_cast<float>(tie / 3);
    const double exact = 3.0 * scale;
    if (exact == tie || static_cast<float>(exact) != tie) continue;
    QuantizedWeight weight({Scheme{}, ScaleType::kFloat32, 1, 1, 1});
    weight.codes = {8 + 3};
    weight.scales = to_bytes({&scale, 1}, FloatType::kFloat32);
    EXPECT_EQ(dequantized(weight, FloatType::kFloat16)[0],
              tie + std::copysign(0x1p-11, exact - tie));
    ++cases;
  }
  EXPECT_GT(cases, 100);
}

TEST(Dequantize, RefusesAnOutputOfTheWrongSize) {
  std::vector<std::byte> out(2 * 3 * 2);
  EXPECT_TRUE(
      refuses([&] { dequantize(random_weight("w4a16", 2, 3).view(), FloatType::kFloat32, out); },
              {"dequantize", "[2, 3] of float32", "got 12"}));
}

// Each weight is within half a step, and no step is wider than its group needs.
void check_quantization(const MatrixView& source, const Scheme& scheme) {
  const QuantizedWeight weight = quantize(source, scheme, threads(3));
  const WeightInfo& info = weight.info;
  ASSERT_NO_THROW(validate(weight.view()));
  ASSERT_EQ(size_of(info.scale_type), 2);
  const std::vector<double> values = exact_values(weight);
  const double steps = (1 << code_bits(scheme.weight)) - 1;
  const std::int64_t size = scheme.group_size == 0 ? info.k : scheme.group_size;
  for (std::int64_t index = 0; index < info.n * info.groups; ++index) {
    const double step = std::abs(load_scale(weight.scales.data(), info.scale_type, index));
    const std::int64_t row_start = index / info.groups * info.k;
    const std::int64_t first = index % info.groups * size;
    double low = 0;
    double high = 0;
    for (std::int64_t i = row_start + first; i < row_start + std::min(first + size, info.k); ++i) {
      const double original = load_float(source.data, source.type, i);
      // The quotient, at most `steps`, is itself rounded to float.
      ASSERT_NEAR(values[i], original, step * (0.5 + steps * 0x1p-24)) << "element " << i;
      low = std::min(low, original);
      high = std::max(high, original);
    }
    const double needed = scheme.zero_points == ZeroPoints::kInteger
                              ? (high - low) / steps
                              : std::max(std::max(high, -low) / ((steps + 1) / 2),
                                         std::min(high, -low) / (steps / 2));
    const FloatType scale_type = float_type_of(info.scale_type);
    ASSERT_LE(step, needed * (1 + 2 * unit_roundoff(scale_type)) + smallest_positive(scale_type));
  }
}

TEST(Quantize, LandsWithinHalfAStepAtEveryMagnitude) {
  for (const FloatType type : kFloatTypes) {
    const float large = type == FloatType::kFloat16 ? 1e4F : 1e37F;
    for (const float magnitude : {1e-40F, 1e-30F, 1e-7F, 1e-4F, 0.02F, large}) {
      std::vector<float> values = normal_values(9 * 233, 1);
      for (float& value : values) value *= magnitude;
      const GuardedBytes data(to_bytes(values, type));
      for (const char* scheme :
           {"w4a16", "w4a16-zp", "w4a16-g32", "w4a16-g32-zp", "w4a16-g1-zp", "w4a16-g3",
            "w4a16-g4096", "w2a16-g32", "w3a16-g8-zp", "w8a16-g32", "w8a16-zp"}) {
        SCOPED_TRACE(concatenate(scheme, " ", type, " ", magnitude));
        check_quantization({data.data(), type, 9, 233, 233, 1}, Scheme::parse(scheme));
      }
    }
  }
}

// Groups far from zero, and constant ones, strain a float zero point. Tiny ones strain every scale.
TEST(Quantize, CoversGroupsOfAnySizeAndOffset) {
  for (const auto& [scheme, last_gap] : {std::pair{"w2a16-g8-fzp", 1},
                                         {"w4a16-g1-fzp", 1},
                                         {"w8a16-g32-fzp", 1},
                                         {"w8a16-t-fzp", 1},
                                         {"w4a16-b2x8-zp", 1},
                                         {"wfp8a16-g8", 32},
                                         {"wfp8a16-b2x16", 32},
                                         {"nvfp4", 2},
                                         {"mxfp4", 2}}) {
    for (const FloatType type : kFloatTypes) {
      for (const float size : {0.0F, 1e-40F, 1e-7F, 0.02F, 100.0F}) {
        for (const float offset : {0.0F, 1e-3F, -3.0F, 5000.0F}) {
          SCOPED_TRACE(concatenate(scheme, " ", type, " ", size, " ", offset));
          std::vector<float> values = normal_values(std::int64_t{5} * 70, 6);
          for (int i = 0; i < 5 * 70; ++i)
            values[i] = std::ldexp(values[i] * size + offset, i / 70 * -5);
          const GuardedBytes data(to_bytes(values, type));
          const QuantizedWeight weight =
              quantize({data.data(), type, 5, 70, 70, 1}, Scheme::parse(scheme), threads(3));
          ASSERT_NO_THROW(validate(weight.view()));
          const std::vector<double> found = exact_values(weight);
          for (int i = 0; i < 5 * 70; ++i) {
            const double original = load_float(data.data(), type, i);
            const std::int64_t index =
                i / 70 * weight.info.groups + i % 70 / columns_per_group(weight.info);
            // The quotient and its sum with a zero point are rounded to float.
            const double step = std::abs(scale_at(weight, index));
            ASSERT_NEAR(found[i], original,
                        step * last_gap / 2 + (std::abs(original) + step) * 0x1p-22)
                << i;
          }
        }
      }
    }
  }
}

TEST(Quantize, UsesAllSixteenCodesWhicheverSideIsLonger) {
  for (const FloatType type : kFloatTypes) {
    for (const float sign : {1.0F, -1.0F}) {
      std::vector<float> row;
      for (int steps = -8; steps < 8; ++steps)
        row.push_back(sign * 0.25F * static_cast<float>(steps));
      EXPECT_EQ(dequantized(quantize_row(row, type, "w4a16"), type), row);
      EXPECT_EQ(dequantized(quantize_row(row, type, "w4a16-zp"), type), row);
    }
  }
}

TEST(Quantize, KeepsZerosExact) {
  for (const char* scheme : {"w4a16-g2", "w4a16-g2-zp", "w2a16-g2", "w8a16-g2-zp", "wfp8a16-g2"}) {
    const QuantizedWeight weight = quantize_row({0, -0.0F, 0, 0.3F}, FloatType::kFloat32, scheme);
    EXPECT_EQ(load_scale(weight.scales.data(), weight.info.scale_type, 0), 0);
    const std::vector<double> values = exact_values(weight);
    EXPECT_EQ(std::count(values.begin(), values.begin() + 3, 0.0), 3);
  }
}

TEST(Quantize, NeverOverflowsTheWeightsType) {
  for (const auto& [type, largest] : {std::pair{FloatType::kFloat16, 65504.0F},
                                      {FloatType::kBFloat16, 0x1.FEp127F},
                                      {FloatType::kFloat32, std::numeric_limits<float>::max()}}) {
    for (const char* scheme : {"w4a16", "w4a16-zp"}) {
      for (const float opposite : {0.0F, -0.98F, -1.0F}) {
        const QuantizedWeight weight = quantize_row({largest, opposite * largest}, type, scheme);
        const double step = std::abs(load_scale(weight.scales.data(), weight.info.scale_type, 0));
        const std::vector<float> values = dequantized(weight, type);
        EXPECT_NEAR(values[0], largest, step + largest * unit_roundoff(type));
        EXPECT_NEAR(values[1], opposite * largest, step + largest * unit_roundoff(type));
      }
    }
  }
}

TEST(Quantize, StopsAtTheLastCodeThatTheWeightsTypeHolds) {
  for (const auto& [type, largest] : {std::pair{FloatType::kFloat16, 65504.0F},
                                      {FloatType::kBFloat16, 0x1.FEp127F},
                                      {FloatType::kFloat32, std::numeric_limits<float>::max()}}) {
    for (const char* scheme : {"w8a16", "w4a16-fzp", "wfp8a16", "nvfp4", "mxfp4"}) {
      for (const float other : {1.0F, 0.0F, -1.0F}) {
        const float value =
            dequantized(quantize_row({largest, other * largest}, type, scheme), type)[0];
        EXPECT_LE(value, largest) << scheme;
        EXPECT_GE(value, largest / 1.51F)
            << scheme;  // FP4's last step, from 6 to 4, is the longest.
      }
    }
  }
}

TEST(Quantize, ReadsAnyStrides) {
  const std::vector<float> storage = normal_values(4000, 2);
  const Scheme scheme = Scheme::parse("w4a16-g16-zp");
  for (const auto& [row_stride, column_stride] :
       {std::pair{1, 11}, {50, 1}, {0, 1}, {1, 0}, {-90, -2}}) {
    const float* const origin = &storage[2001];
    std::vector<float> dense;
    for (int n = 0; n < 11; ++n) {
      for (int k = 0; k < 40; ++k) dense.push_back(origin[n * row_stride + k * column_stride]);
    }
    EXPECT_EQ(quantize({origin, FloatType::kFloat32, 11, 40, row_stride, column_stride}, scheme),
              quantize({dense.data(), FloatType::kFloat32, 11, 40, 40, 1}, scheme));
  }
}

TEST(Quantize, NamesTheFirstNonFiniteWeight) {
  for (const FloatType type : kFloatTypes) {
    for (const float bad : {kInfinity, -kInfinity, std::nanf("")}) {
      std::vector<float> values(8 * 10);
      values[23] = values[71] = bad;
      const std::vector<std::byte> data = to_bytes(values, type);
      EXPECT_TRUE(
          refuses([&] { quantize({data.data(), type, 8, 10, 10, 1}, Scheme{}, threads(4)); },
                  {"quantize", "finite", "at row 2, column 3"}));
    }
  }
}

TEST(Quantize, RefusesBadShapes) {
  const float one = 1;
  const auto broadcast = [&](std::int64_t n, std::int64_t k) {
    return [=] { quantize({&one, FloatType::kFloat32, n, k, 0, 0}, Scheme{}); };
  };
  EXPECT_TRUE(refuses(broadcast(4, 0), {"quantize: K", "got 0"}));
  EXPECT_TRUE(refuses(broadcast(0, 4), {"quantize: N", "got 0"}));
  EXPECT_TRUE(refuses(broadcast(kMaxDimension, kMaxDimension), {"quantize: N * K"}));
  EXPECT_TRUE(
      refuses([&] { quantize({&one, FloatType::kFloat32, 1, 1}, Scheme{}, QuantizedBuffers{}); },
              {"quantize: codes"}));
}

TEST(Quantize, KeepsFloatWeightsAndRefusesToScaleThem) {
  for (const FloatType type : kFloatTypes) {
    const std::vector<std::byte> values = to_bytes(std::array{1.1F, -0.0F, 0x1p-20F, -3.0F}, type);
    QuantizedWeight weight = quantize({values.data(), type, 2, 2, 2}, kUnquantized);
    std::vector<std::byte> restored(values.size());
    dequantize(weight.view(), type, restored);
    EXPECT_EQ(restored, values);

    store_float(weight.scales.data(), type, 1, 2);
    EXPECT_TRUE(refuses([&] { validate(weight.view()); }, {"must be 1, got 2 at row 1"}));
    store_float(weight.codes.data(), type, 1, std::numeric_limits<float>::infinity());
    EXPECT_TRUE(refuses([&] { validate(weight.view()); }, {"finite", "row 0, column 1"}));
    weight.info.channel_scales = ChannelScales::kMultiply;
    EXPECT_TRUE(refuses([&] { validate(weight.info); }, {"w16a16 has no"}));
  }
}

}  // namespace
}  // namespace needlefish
