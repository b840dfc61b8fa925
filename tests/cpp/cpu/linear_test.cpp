// linear on the CPU, on every instruction set that this processor has, against float64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <memory>
#include <numbers>
#include <random>
#include <set>
#include <string>

#include "api/run.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "cpu/backend.h"
#include "cpu/exponential.h"
#include "cpu/instruction_sets.h"
#include "needlefish/linear.h"
#include "needlefish/quantize.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

constexpr std::array kActivations = {Activation::kNone, Activation::kRelu, Activation::kSilu,
                                     Activation::kGelu};

// One row, several rows decoded in registers or not, and more than a tile, on every set.
constexpr std::array kRowCounts = {1, 2, 7, 14};

double activate(double value, Activation activation) {
  if (activation == Activation::kRelu) return std::max(value, 0.0);
  if (activation == Activation::kSilu) return value / (1 + std::exp(-value));
  if (activation == Activation::kGelu) return value * std::erfc(-value / std::numbers::sqrt2) / 2;
  return value;
}

struct Input {
  Input(std::span<const float> values, std::int64_t k, FloatType type)
      : memory(to_bytes(values, type)),
        view{memory.data(), type, std::ssize(values) / k, k, k, 1} {}
  Input(std::int64_t m, std::int64_t k, FloatType type)
      : Input(normal_values(m * k, static_cast<std::uint32_t>(m)), k, type) {}

  GuardedBytes memory;
  MatrixView view;
};

struct Options {
  const void* bias = nullptr;
  Activation activation = Activation::kNone;
  int thread_count = 3;
};

class CpuLinear : public testing::TestWithParam<std::string_view> {
 protected:
  static std::vector<std::byte> run(const MatrixView& x, const Packed& packed,
                                    Options options = {}) {
    const GuardedBytes y(x.rows * packed.layout.info.n * size_of(x.type));
    const LinearCall call{x, packed.view(), options.bias, options.activation, y.data()};
    const Context context{.parallel_for = threads(options.thread_count)};
    needlefish::run(gemm_of(call), context, GetParam());
    return {y.bytes().begin(), y.bytes().end()};
  }

  static void check(const MatrixView& x, const QuantizedWeight& weight, Options options = {}) {
    const Packed packed(weight);
    SCOPED_TRACE(concatenate(packed.layout, " on ", x.rows, " rows of ", x.type));
    const std::vector<std::byte> y = run(x, packed, options);
    const std::vector<double> w = exact_values(weight);
    // A term is rounded twice as a product, once by a float zero point and twice by a channel
    // scale, then by each later addition: within its block of 128 positions, among the slots, and
    // of the bias.
    const int roundings = 2 + (weight.info.scheme.zero_points == ZeroPoints::kFloat ? 1 : 0) +
                          (weight.channel_scales.empty() ? 0 : 2);
    const double gamma =
        static_cast<double>(roundings + 128 + packed.layout.slots + 1) * 0x1.01p-24;
    std::vector<float> row(x.columns);
    for (std::int64_t m = 0; m < x.rows; ++m) {
      load_floats(x.data, x.type, m * x.row_stride, x.column_stride, row);
      for (std::int64_t n = 0; n < weight.info.n; ++n) {
        double sum = options.bias == nullptr ? 0 : load_float(options.bias, x.type, n);
        double magnitude = std::abs(sum);
        for (std::int64_t k = 0; k < x.columns; ++k) {
          sum += row[k] * w[n * x.columns + k];
          magnitude += std::abs(row[k] * w[n * x.columns + k]);
        }
        double error = gamma * magnitude;
        // No activation is steeper than 1.13, and computing one takes a few more roundings.
        if (options.activation != Activation::kNone) error = 1.13 * error + 0x1p-21 * std::abs(sum);
        const double expected = activate(sum, options.activation);
        error += unit_roundoff(x.type) * (std::abs(expected) + error) + smallest_positive(x.type);
        ASSERT_NEAR(load_float(y.data(), x.type, m * weight.info.n + n), expected, error)
            << "row " << m << ", channel " << n;
      }
    }
  }

  static void check_row_counts(const QuantizedWeight& weight,
                               FloatType type = FloatType::kFloat32) {
    for (const int m : kRowCounts) check(Input(m, weight.info.k, type).view, weight);
  }
};

// Some sets only add integer instructions, and share their float kernels with a later one.
std::vector<std::string_view> float_sets() {
  std::vector<std::string_view> sets;
  std::set<std::tuple<const void*, const void*, const void*>> seen;
  const std::vector<std::string_view> all = cpu::instruction_sets();
  for (const std::string_view name : std::vector(all.rbegin(), all.rend())) {
    const cpu::InstructionSet& set = cpu::find_instruction_set(name);
    if (seen.emplace(set.floats, set.bfloat16, set.matrices).second) sets.push_back(name);
  }
  return sets;
}

INSTANTIATE_TEST_SUITE_P(, CpuLinear, testing::ValuesIn(float_sets()), [](const auto& set) {
  std::string name(set.param);
  std::ranges::replace(name, '-', '_');
  return name;
});

// Fills a weight's 8-bit scales with bytes below `end`, counting from both ends of the range.
QuantizedWeight with_extreme_scales(QuantizedWeight weight, int end) {
  for (int i = 0; i < std::ssize(weight.scales); ++i) {
    const int bits = (i % 2 == 0 ? i / 2 : end - 1 - i / 2) % end;
    const bool is_nan = weight.info.scheme == kNvfp4 && bits == 0x7F;
    weight.scales[i] = static_cast<std::byte>(is_nan ? 0 : bits);
  }
  return weight;
}

TEST_P(CpuLinear, ReproducesEachWeightExactly) {
  constexpr std::int64_t kK = 150;
  std::vector<float> identity(kK * kK);
  for (std::int64_t k = 0; k < kK; ++k) identity[k * kK + k] = 1;
  for (const FloatType scale_type : kFloatTypes) {
    for (const QuantizedWeight& weight :
         {random_weight("w4a16-g32", 37, kK, scale_type),
          random_weight("w4a16-g32-zp", 37, kK, scale_type, 7),
          random_weight("w2a16", 37, kK, scale_type),
          random_weight("w8a16-g32-zp", 37, kK, scale_type),
          random_weight("wfp8a16-g16", 37, kK, scale_type),
          random_weight("w16a16", 37, kK, scale_type),
          with_extreme_scales(random_weight("nvfp4", 37, kK), 0xFF),
          with_extreme_scales(random_weight("mxfp4", 37, kK), 0xFC)}) {
      const Packed packed(weight);
      const std::vector<double> w = exact_values(weight);
      for (const std::int64_t rows : {std::int64_t{1}, kK}) {
        for (std::int64_t first = 0; first < kK; first += rows) {
          const auto y = run({&identity[first * kK], FloatType::kFloat32, rows, kK, kK, 1}, packed);
          for (std::int64_t i = 0; i < rows * 37; ++i) {
            ASSERT_EQ(load_float(y.data(), FloatType::kFloat32, i),
                      static_cast<float>(w[i % 37 * kK + first + i / 37]));
          }
        }
      }
    }
  }
}

TEST_P(CpuLinear, TakesAwkwardK) {
  for (const char* scheme : {"w4a16", "w4a16-zp", "w4a16-g32-zp", "w4a16-g128"}) {
    for (const int k : {1, 17, 232, 576, 7392, 10944, 28672}) {
      check_row_counts(random_weight(scheme, 17, k));
    }
  }
}

TEST_P(CpuLinear, TakesEveryDecoderAtAwkwardSizes) {
  std::size_t turn = 0;
  for (const char* scheme : kDecoderSchemes) {
    for (const auto& [n, k] : {std::pair{1, 1}, {17, 17}, {33, 232}, {70, 576}, {3, 28672}}) {
      check_row_counts(random_weight(scheme, n, k, kFloatTypes.at(turn % 3), 0,
                                     kChannelScales.at(turn / 3 % 3)));
      ++turn;
    }
    for (const ChannelScales use : kChannelScales) {
      check_row_counts(random_weight(scheme, 40, 300, FloatType::kBFloat16, 11, use));
    }
  }
}

// Under a group_index, these take an odd number of slots of 16, 32, 64 and 128.
TEST_P(CpuLinear, TakesOneGroupInAnyNumberOfSlots) {
  for (const char* scheme : kDecoderSchemes) {
    for (const int k : {33, 144, 160, 192, 384}) {
      const QuantizedWeight weight = random_weight(scheme, 33, k, FloatType::kFloat16, 1);
      check_row_counts(weight, FloatType::kFloat32);
      check_row_counts(weight, FloatType::kBFloat16);
    }
  }
}

TEST_P(CpuLinear, TakesBfloat16InEveryHeightOfTile) {
  for (const char* scheme : kDecoderSchemes) {
    const QuantizedWeight weight = random_weight(scheme, 33, 232);
    for (int m = 1; m <= 17; ++m) check(Input(m, 232, FloatType::kBFloat16).view, weight);
  }
  check(Input(150, 28672, FloatType::kBFloat16).view, random_weight("w4a16-zp", 2, 28672));
}

TEST_P(CpuLinear, TakesFloatWeightsOfEachTypeUnderEachTypeOfX) {
  for (const FloatType weight_type : kFloatTypes) {
    for (const FloatType type : kFloatTypes) {
      for (const auto& [n, k] : {std::pair{1, 1}, {17, 37}, {70, 576}, {3, 7392}}) {
        check_row_counts(random_weight("w16a16", n, k, weight_type), type);
      }
    }
    const QuantizedWeight weight = random_weight("w16a16", 33, 232, weight_type);
    const Input bias(1, 33, weight_type);
    for (int m = 1; m <= 25; ++m) {
      check(Input(m, 232, weight_type).view, weight, {bias.view.data, Activation::kRelu});
    }
  }
}

// Which panels go together depends on the threads.
TEST_P(CpuLinear, TakesOneRowThroughSeveralPanelsAtOnce) {
  const Input x(1, 400, FloatType::kBFloat16);
  for (const FloatType type : kFloatTypes) {
    for (const char* scheme : {"w16a16", "w4a16-g32-zp"}) {
      const QuantizedWeight weight = random_weight(scheme, 330, 400, type);
      check(x.view, weight, {.thread_count = 1});
      const Packed packed(weight);
      EXPECT_EQ(run(x.view, packed, {.thread_count = 1}),
                run(x.view, packed, {.thread_count = 11}));
    }
  }
}

TEST_P(CpuLinear, KeepsSubnormalBfloat16WeightsAndProducts) {
  for (const auto& [w, x] :
       {std::pair{0x1p-130F, 0x1p100F}, {0x1p100F, 0x1p-130F}, {0x1p-100F, 0x1p-30F}}) {
    const Input values(std::array{0.0F, w}, 2, FloatType::kBFloat16);
    const auto y = run(Input(std::array{1.0F, x}, 2, FloatType::kBFloat16).view,
                       Packed(quantize(values.view, kUnquantized)));
    EXPECT_EQ(load_float(y.data(), FloatType::kBFloat16, 0), w * x);
  }
}

// Instructions that multiply bfloat16 would take these inputs, or their sum, for zero.
TEST_P(CpuLinear, KeepsSubnormalInputsAndSums) {
  QuantizedWeight weight({kMxfp4, ScaleType::kFloat8E8M0, 1, 2, 1});
  weight.codes = {0x1, 0x9};  // 0.5 and -0.5.
  weight.scales = {std::byte{127 + 100}};
  for (int exponent = -126; exponent < -110; ++exponent) {
    const float size = std::ldexp(1.0F, exponent);
    for (const auto& values : {std::array{size * 129 / 128, size}, {size / 128, 0}}) {
      const auto y = run(Input(values, 2, FloatType::kBFloat16).view, Packed(weight));
      EXPECT_EQ(load_float(y.data(), FloatType::kBFloat16, 0), size * 0x1p92F) << exponent;
    }
  }
}

TEST_P(CpuLinear, TakesAwkwardN) {
  for (const int n : {1, 17, 32, 33, 1408}) check_row_counts(random_weight("w4a16-g32-zp", n, 160));
}

TEST_P(CpuLinear, TakesAnyM) {
  const QuantizedWeight weight = random_weight("w4a16-g64-zp", 40, 200);
  for (int m = 1; m <= 33; ++m) check(Input(m, 200, FloatType::kFloat32).view, weight);
  // Both sides of a band, and more than one pass.
  for (const int m : {240, 241, 257, 16384}) check(Input(m, 200, FloatType::kFloat32).view, weight);
}

TEST_P(CpuLinear, TakesSparseWeights) {
  for (const char* scheme : {"w4a16-g128-2of4", "w3a16-g20-zp-2of4", "w8a16-2of4",
                             "w8a16-g16-zp-2of4", "wfp8a16-2of4"}) {
    check_row_counts(random_weight(scheme, 35, 300));
  }
}

TEST_P(CpuLinear, TakesRandomSchemesShapesAndTypes) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const int group_size = trial % 2 == 0 ? up_to(200) : 16 * up_to(20);
    const std::string scheme =
        concatenate("w", std::array{2, 3, 4, 8}.at(random() % 4), "a16-g", group_size,
                    std::array{"", "-zp", "-fzp"}.at(random() % 3));
    const int n = up_to(200);
    const int k = up_to(700);
    const FloatType scale_type = kFloatTypes.at(random() % 3);
    const int indexed_groups = trial % 3 == 0 ? up_to(trial % 9 == 0 ? 40 : 2) : 0;
    const FloatType type = kFloatTypes.at(random() % 3);
    const Input bias(1, n, type);
    check(Input(up_to(20), k, type).view, random_weight(scheme, n, k, scale_type, indexed_groups),
          {.bias = trial % 5 == 0 ? nullptr : bias.view.data,
           .activation = kActivations.at(random() % 4),
           .thread_count = up_to(5)});
  }
}

TEST_P(CpuLinear, FusesBiasAndActivationOverTheirWholeRange) {
  const QuantizedWeight weight = random_weight("w4a16-g32", 201, 32);
  std::vector<float> ramp;
  for (int i = -100; i <= 100; ++i) ramp.push_back(static_cast<float>(i * std::abs(i)) / 50);
  for (const FloatType type : kFloatTypes) {
    const Input bias(ramp, 201, type);
    for (const Activation activation : kActivations) {
      check(Input(3, 32, type).view, weight, {.bias = bias.view.data, .activation = activation});
    }
  }
}

TEST_P(CpuLinear, ReadsViewsAndNothingBetweenTheirElements) {
  constexpr std::int64_t kK = 50;
  for (const FloatType type : kFloatTypes) {
    for (const std::int64_t m : kRowCounts) {
      const std::vector<float> values = normal_values(m * kK, 3);
      for (const auto& [row_stride, column_stride] :
           {std::pair<std::int64_t, std::int64_t>{kK + 3, 1},
            {1, m},
            {0, 1},
            {1, 0},
            {3 * kK, 2}}) {
        const GuardedBytes memory(((m - 1) * row_stride + (kK - 1) * column_stride + 1) *
                                  size_of(type));
        for (std::int64_t i = 0; i < m * kK; ++i) {
          store_float(memory.data(), type, i / kK * row_stride + i % kK * column_stride, values[i]);
        }
        const MatrixView x{memory.data(), type, m, kK, row_stride, column_stride};
        check(x, random_weight("w4a16-g16", 5, kK));
        check(x, random_weight("w4a16-g16", 5, kK, FloatType::kFloat16, 4));
      }
    }
  }
}

TEST_P(CpuLinear, UsesSubnormalScalesAsStored) {
  for (const FloatType scale_type : kFloatTypes) {
    for (const char* scheme : {"w4a16-g32-zp", "w4a16-g32-fzp", "wfp8a16-g32"}) {
      QuantizedWeight weight = random_weight(scheme, 70, 64, scale_type);
      for (int i = 0; i < 66; ++i) {
        const auto scale = static_cast<float>((i - 30) * smallest_positive(scale_type));
        store_float(weight.scales.data(), scale_type, i, scale);
      }
      for (const std::int64_t m : kRowCounts) {
        std::vector<float> values = normal_values(m * 64, 4);
        for (float& value : values) value *= 0x1p60F;
        check(Input(values, 64, FloatType::kBFloat16).view, weight);
        check(Input(values, 64, FloatType::kFloat32).view, weight);
      }
    }
  }
}

TEST_P(CpuLinear, DoesNotOverflowOnLargeFloat16Inputs) {
  for (const std::int64_t m : kRowCounts) {
    const Input x(std::vector<float>(m * 16, 60000), 16, FloatType::kFloat16);
    QuantizedWeight weight = random_weight("w4a16", 9, 16);
    weight.scales = to_bytes(std::vector<float>(9, 0x1p-7F), FloatType::kFloat16);
    check(x.view, weight);
  }
}

TEST_P(CpuLinear, KeepsNonFiniteInputsToTheirOwnRow) {
  const Packed packed(random_weight("w4a16-g24-zp", 40, 100));
  for (const std::int64_t m : {2, 7, 14}) {
    for (const Activation activation : kActivations) {
      std::vector<float> values = normal_values(m * 100, 5);
      const auto result = [&] {
        return run(Input(values, 100, FloatType::kFloat16).view, packed,
                   {.activation = activation});
      };
      const std::vector<std::byte> clean = result();
      values[0] = std::numeric_limits<float>::infinity();
      values[99] = std::numeric_limits<float>::quiet_NaN();
      const std::vector<std::byte> y = result();
      for (int n = 0; n < 40; ++n)
        EXPECT_TRUE(std::isnan(load_float(y.data(), FloatType::kFloat16, n)));
      EXPECT_TRUE(std::equal(y.begin() + 80, y.end(), clean.begin() + 80));
    }
  }
}

TEST_P(CpuLinear, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Packed packed(random_weight("w4a16-g32-zp", 300, 520));
  for (const int m : {1, 7, 241, 300}) {
    const Input x(m, 520, FloatType::kFloat32);
    const std::vector<std::byte> first = run(x.view, packed, {.thread_count = 1});
    for (const int count : {1, 2, 3, 7, 64}) {
      EXPECT_EQ(run(x.view, packed, {.thread_count = count}), first);
    }
  }
}

TEST_P(CpuLinear, ServesSeveralCallersFromOneWeight) {
  const Packed packed(random_weight("w4a16-g32", 100, 300, FloatType::kFloat16, 10));
  const Input x(20, 300, FloatType::kBFloat16);
  const std::vector<std::byte> first = run(x.view, packed);
  threads(4)(100, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) EXPECT_EQ(run(x.view, packed), first);
  });
}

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
