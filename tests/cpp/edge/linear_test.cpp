// The arithmetic of exported programs, with no PyTorch. The Python tests compare it with PyTorch's.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "core/scales.h"
#include "edge/linear.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

// W is [[1, 2], [-3, 0]], and every number below is exact.
QuantizedWeight small_weight(std::string_view scheme) {
  QuantizedWeight weight({Scheme::parse(scheme), ScaleType::kFloat32, 2, 2, 1});
  weight.codes = {129, 130, 125, 128};
  for (const int row : {0, 1}) store_scale(weight.scales.data(), ScaleType::kFloat32, row, 1);
  return weight;
}

class EdgeLinear : public testing::Test {
 protected:
  Packed packed_{small_weight("w8a8-azp")};
  std::array<float, 4> x_{0, 255, -0.5F, 127};  // The rows' own steps are 1 and 0.5.
  std::array<float, 4> y_{};
  edge::LinearCall call_{
      .x = {x_.data(), FloatType::kFloat32, 2, 2, 2}, .weight = packed_.view(), .y = y_.data()};
};

TEST_F(EdgeLinear, QuantizesEachRowByItsOwnRange) {
  edge::linear(call_, {});
  EXPECT_EQ(y_, (std::array<float, 4>{510, 0, 253.5F, 1.5F}));
}

TEST_F(EdgeLinear, TakesFloatsOrCodesWithTheProgramsScales) {
  const std::array scales{2.0};
  const std::array<std::int64_t, 1> zero_points{27};
  call_.x_scales = {scales, zero_points};
  edge::linear(call_, {});  // x saturates at 200, and 127 is a tie that rounds to 128.
  const std::array<float, 4> expected{400, 0, 256, 0};
  EXPECT_EQ(y_, expected);

  const std::array<std::int8_t, 4> codes{27, 127, 27, 91};
  call_.x.data = nullptr;
  call_.x_codes = codes.data();
  y_ = {};
  edge::linear(call_, {});
  EXPECT_EQ(y_, expected);
}

TEST_F(EdgeLinear, RoundsYToInt8AndReturnsItsValuesOrItsCodes) {
  call_.epilogue.output_scale = {4, 10};
  edge::linear(call_, {});
  EXPECT_EQ(y_, (std::array<float, 4>{468, 0, 252, 0}));

  std::array<std::int8_t, 4> codes{};
  call_.y = codes.data();
  call_.returns_codes = true;
  edge::linear(call_, {});
  EXPECT_EQ(codes, (std::array<std::int8_t, 4>{127, 10, 73, 10}));
}

TEST_F(EdgeLinear, RefusesCallsThatAreIncomplete) {
  const auto after = [&](auto damage) {
    return [=, call = call_]() mutable {
      damage(call);
      edge::linear(call, {});
    };
  };
  const std::array<std::int8_t, 4> codes{};
  const Packed symmetric(small_weight("w8a8"));
  EXPECT_TRUE(refuses(after([&](auto& c) { c.x_codes = codes.data(); }), {"x needs scales"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.x_scales = edge::GivenScales{}; }), {"its 2 rows"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.returns_codes = true; }), {"y needs a scale"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.x.data = nullptr; }), {"must have data"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.x.columns = 3; }), {"K = 2, got 3"}));
  EXPECT_TRUE(refuses(after([&](auto& c) { c.weight = symmetric.view(); }), {"-azp, got w8a8"}));
}

}  // namespace
}  // namespace needlefish
