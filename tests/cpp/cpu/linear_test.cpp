// linear with float x, on every instruction set that this processor has.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <string>

#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "needlefish/quantize.h"
#include "tests/cpp/cpu/linear_fixture.h"

namespace needlefish {
namespace {

using namespace testing_support;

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
          random_weight("w3a16-g16", 37, kK, scale_type),
          random_weight("w5a16-g16-zp", 37, kK, scale_type),
          random_weight("w6a16-g48", 37, kK, scale_type), random_weight("nf4", 37, kK, scale_type),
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

TEST_P(CpuLinear, TakesMinimumsAndTwoLevelsOfScales) {
  for (const std::string& scheme : gguf_schemes("a16")) {
    const QuantizedWeight weight = random_weight(scheme, 33, 768);
    check_row_counts(weight, FloatType::kFloat32);
    check_row_counts(weight, FloatType::kBFloat16);
    check(Input(1, 256, FloatType::kBFloat16).view, random_weight(scheme, 170, 256),
          {.thread_count = 1});
  }
  // The last takes several blocks of expanded minimums.
  for (const auto& [scheme, k] : {std::pair{"w8a16-min", 300},
                                  {"w3a16-min", 300},
                                  {"wnf4a16-g32-k8", 256},
                                  {"w4a16-g16-min", 4200}}) {
    check_row_counts(random_weight(scheme, 3, k), FloatType::kBFloat16);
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
  for (const char* scheme :
       {"w4a16-g128-2of4", "w3a16-g20-zp-2of4", "w8a16-2of4", "w8a16-g16-zp-2of4", "wfp8a16-2of4",
        "w2a16-g32-2of4", "w5a16-g16-zp-2of4", "w6a16-2of4", "wnf4a16-g64-2of4"}) {
    check_row_counts(random_weight(scheme, 35, 300));
    check(Input(3, 600, FloatType::kBFloat16).view, random_weight(scheme, 35, 600));
  }
}

TEST_P(CpuLinear, TakesRandomSchemesShapesAndTypes) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const int group_size = trial % 2 == 0 ? up_to(200) : 16 * up_to(20);
    const std::string scheme =
        concatenate("w", std::array{2, 3, 4, 5, 6, 8}.at(random() % 6), "a16-g", group_size,
                    std::array{"", "-zp", "-fzp", "-min"}.at(random() % 4));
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

}  // namespace
}  // namespace needlefish
