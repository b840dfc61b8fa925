// What a call on the CPU does whatever its instruction set: its checks, and the choice of that set.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <memory>
#include <string>

#include "cpu/backend.h"
#include "cpu/isa/exponential.h"
#include "tests/cpp/cpu/linear_fixture.h"

namespace needlefish {
namespace {

using namespace testing_support;

TEST(CpuLinearOffsets, ReachPastTwoToThe31) {
  // Rows 2^31 elements apart. calloc leaves the pages between them untouched.
  constexpr std::int64_t kStride = std::int64_t{1} << 31;
  const std::unique_ptr<void, decltype(&std::free)> memory(std::calloc(kStride + 1, 2), std::free);
  ASSERT_NE(memory, nullptr);
  store_float(memory.get(), FloatType::kBFloat16, kStride, 3);
  QuantizedWeight weight({Scheme{}, ScaleType::kFloat32, 1, 1, 1});
  weight.codes = {8 + 2};
  store_float(weight.scales.data(), FloatType::kFloat32, 0, 1);
  std::array<std::uint16_t, 2> y{};
  linear({.x = {memory.get(), FloatType::kBFloat16, 2, 1, kStride, 1},
          .weight = Packed(weight).view(),
          .y = y.data()},
         {});
  EXPECT_EQ(bfloat16_to_float(y[1]), 6);
}

TEST(Exponential, IsWithinTwoUnitsInTheLastPlace) {
  for (int step = -87000; step <= 88700; ++step) {
    const float x = static_cast<float>(step) / 1000;
    const double exact = std::exp(double{x});
    ASSERT_NEAR(cpu::exponential(x), exact, std::ldexp(2.0, std::ilogb(exact) - 23)) << x;
  }
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float x : {88.73F, 1e30F, kInfinity}) {
    EXPECT_EQ(cpu::exponential(x), kInfinity);
    EXPECT_EQ(1 + cpu::exponential(-x), 1);
  }
}

TEST(Linear, DoesNothingForNoRows) {
  const Packed packed(random_weight("w4a16", 4, 8));
  EXPECT_NO_THROW(linear({.x = {nullptr, FloatType::kFloat16, 0, 8}, .weight = packed.view()}, {}));
}

TEST(Linear, RefusesMismatchedArguments) {
  const Packed packed(random_weight("w4a16-g8", 4, 16));
  const Input x(2, 16, FloatType::kFloat32);
  std::array<float, 8> y{};
  const auto after = [&](void (*damage)(LinearCall&), DeviceFamily family = DeviceFamily::kCpu) {
    return [&, damage, family] {
      LinearCall call{.x = x.view, .weight = packed.view(), .y = y.data()};
      damage(call);
      linear(call, {.family = family});
    };
  };
  EXPECT_NO_THROW(after([](LinearCall&) {})());
  EXPECT_TRUE(refuses(after([](auto& c) { c.x.columns = 15; }), {"linear: ", "K = 16, got 15"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.x.rows = -1; }), {"rows, got -1"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.x.rows = kMaxRows + 1; }), {"rows, got 2147483648"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.y = nullptr; }), {"y must have data"}));
  EXPECT_TRUE(
      refuses(after([](auto& c) { c.bias = &c.weight.bytes[1]; }), {"bias must be aligned"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.weight.bytes = {}; }), {"bytes, got 0"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.weight.layout.version = 9; }), {"got version 9"}));
  EXPECT_TRUE(refuses(after([](auto& c) { c.weight.layout.slots = 1; }), {"slots must suit"}));
  EXPECT_TRUE(refuses(after([](LinearCall&) {}, DeviceFamily::kCuda),
                      {"x is on cuda", "got one packed for cpu"}));
}

TEST(Linear, SaysWhatToCastToOnAGpu) {
  if (!kHasCuda) GTEST_SKIP() << "needs the GPU back end";
  const PackedLayout layout =
      plan_layout({Scheme{}, ScaleType::kFloat16, 4, 16, 1}, {}, DeviceFamily::kCuda);
  const GuardedBytes bytes(packed_bytes(layout) + 4096 - packed_bytes(layout) % 4096);
  const LinearCall call{.x = {nullptr, FloatType::kFloat32, 0, 16},
                        .weight = {layout, bytes.bytes().first(packed_bytes(layout))}};
  EXPECT_TRUE(refuses([&] { linear(call, {.family = DeviceFamily::kCuda}); },
                      {"float16 or bfloat16, got float32"}));
}

TEST(Linear, RefusesBytesWhoseTablesPointOutsideTheWeight) {
  QuantizedWeight weight = random_weight("w4a16-g8", 4, 16, FloatType::kFloat16, 2);
  const Packed packed(weight);
  const Input x(1, 16, FloatType::kFloat32);
  std::array<float, 4> y{};
  const LinearCall call{.x = x.view, .weight = packed.view(), .y = y.data()};
  for (const std::byte filler : {std::byte{0x01}, std::byte{0x80}, std::byte{0xFF}}) {
    std::ranges::fill(packed.bytes, filler);
    EXPECT_TRUE(refuses([&] { linear(call, {}); }, {"linear: ", "out of range"}));
    EXPECT_TRUE(
        refuses([&] { unpack(packed.view(), weight.buffers()); }, {"unpack: ", "out of range"}));
  }
}

// Under an emulator, this shows that the other tests reach the sets that they are there for.
TEST(InstructionSets, AreThoseOfTheEmulatedProcessor) {
  const char* const expected = std::getenv("NEEDLEFISH_EXPECTED_SETS");
  if (expected == nullptr) GTEST_SKIP() << "needs NEEDLEFISH_EXPECTED_SETS";
  std::string names;
  for (const std::string_view set : cpu::instruction_sets()) {
    names += concatenate(names.empty() ? "" : "+", set);
  }
  EXPECT_EQ(names, expected);
}

// The variable is read once, so each value needs a process of its own.
[[noreturn]] void report_set_in_use(const char* forced) {
  setenv("NEEDLEFISH_CPU_ISA", forced, 1);
  try {
    std::cerr << cpu::instruction_set_in_use();
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what();
  }
  std::_Exit(0);
}

TEST(InstructionSetDeathTest, FollowsTheEnvironment) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::vector<std::string_view> sets = cpu::instruction_sets();
  EXPECT_EQ(sets.back(), "portable");
  EXPECT_EXIT(report_set_in_use("portable"), testing::ExitedWithCode(0), "^portable$");
  EXPECT_EXIT(report_set_in_use(""), testing::ExitedWithCode(0), concatenate("^", sets[0], "$"));
  EXPECT_EXIT(report_set_in_use("mmx"), testing::ExitedWithCode(0),
              "NEEDLEFISH_CPU_ISA: .*portable.*got \"mmx\"");
}

}  // namespace
}  // namespace needlefish
