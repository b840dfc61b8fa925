// Quantised activations on the CPU, on every instruction set that this processor has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>

#include "api/run.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/scales.h"
#include "cpu/backend.h"
#include "cpu/packed_layout.h"
#include "needlefish/linear.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

constexpr FloatType kFloat = FloatType::kFloat32;

// Each width of code, with and without each kind of zero point, in slots of each size.
constexpr std::array kIntegerSchemes = {"w4a8",         "w4a8-g32",         "w3a4-g16-zp",
                                        "w4a8-g64-azp", "w2a8-g128-zp-azp", "w8a8",
                                        "w8a8-g16-zp",  "w8a4-azp",         "w8a8-g256-zp-azp",
                                        "w6a8-g16",     "w5a8-g32-zp-azp",  "wiq4a8-azp"};

// As one group under a group_index, these take an odd number of slots of 16, 32, 64 and 128.
constexpr std::array kOddSlotColumns = {1, 33, 48, 80, 96, 112, 160, 192, 272, 384};

MatrixView view_of(std::span<const float> x, std::int64_t k) {
  return {x.data(), kFloat, std::ssize(x) / k, k, k, 1};
}

// Quantised rows, each array of which ends at a page that cannot be touched.
struct Tokens {
  Tokens(std::span<const float> x, const Packed& packed)
      : info(packed.layout.info),
        rows(std::ssize(x) / info.k),
        code_memory(x.size()),
        scale_memory(rows * activation_groups(info) * sizeof(float)),
        zero_point_memory(rows * sizeof(std::int32_t)),
        codes(reinterpret_cast<std::uint8_t*>(code_memory.data())),
        scales(reinterpret_cast<float*>(scale_memory.data())),
        zero_points(info.scheme.activation_zero_points
                        ? reinterpret_cast<std::int32_t*>(zero_point_memory.data())
                        : nullptr) {
    quantize_activations(view_of(x, info.k), packed.view(), {codes, scales, zero_points},
                         {.parallel_for = threads(2)});
  }

  [[nodiscard]] double value(std::int64_t row, std::int64_t column) const {
    const std::uint8_t code = codes[row * info.k + column];
    const int zero_point = zero_points == nullptr ? 0 : zero_points[row];
    const double steps = is_integer(info.scheme.activation)
                             ? static_cast<std::int8_t>(code) - zero_point
                             : value_of_code(WeightElement::kFp8, code);
    const std::int64_t groups = activation_groups(info);
    return steps *
           scales[row * groups + (groups == 1 ? 0 : column / info.scheme.activation_group_size)];
  }

  WeightInfo info;
  std::int64_t rows;
  GuardedBytes code_memory, scale_memory, zero_point_memory;
  std::uint8_t* codes;
  float* scales;
  std::int32_t* zero_points;
};

std::vector<float> run(LinearCall call, std::string_view set, int thread_count = 2) {
  std::vector<float> result(call.x.rows * call.weight.layout.info.n);
  const GuardedBytes y(result.size() * sizeof(float));
  call.y = y.data();
  const Context context{.parallel_for = threads(thread_count)};
  needlefish::run(gemm_of(call), context, set);
  std::memcpy(result.data(), y.data(), y.bytes().size());
  return result;
}

std::vector<float> run(const Tokens& x, const Packed& packed, std::string_view set) {
  return run({.x = {nullptr, kFloat, x.rows, x.info.k},
              .weight = packed.view(),
              .quantized_x = {x.codes, x.scales, x.zero_points}},
             set);
}

// Checks every instruction set against float64, and returns the last one's result.
std::vector<float> check(const Tokens& x, const QuantizedWeight& weight, const Packed& packed) {
  const WeightInfo& info = weight.info;
  const bool is_integer_sum = cpu::multiplies_integers(info.scheme);
  const bool is_one_sum =
      is_integer_sum && info.groups == 1 && info.scheme.zero_points != ZeroPoints::kMinimum;
  // A conversion, the scales of the group, the channel and the token, and the float additions.
  const std::int64_t additions = is_one_sum ? 1 : packed.layout.slots;
  const double gamma = static_cast<double>(5 + additions + (is_integer_sum ? 0 : 130)) * 0x1.01p-24;
  const ExactProduct exact(weight);
  std::vector<double> row(info.k);
  std::vector<std::pair<double, double>> expected;
  for (std::int64_t m = 0; m < x.rows; ++m) {
    for (std::int64_t k = 0; k < info.k; ++k) row[k] = x.value(m, k);
    for (std::int64_t n = 0; n < info.n; ++n) {
      auto [sum, magnitude] = exact.of(row, n);
      // One exact sum rounds in proportion to itself. What is added is float64's own error.
      if (is_one_sum) magnitude = std::abs(sum) + 0x1p-16 * magnitude;
      expected.emplace_back(sum, gamma * magnitude);
    }
  }
  std::vector<float> y;
  for (const std::string_view set : cpu::instruction_sets()) {
    y = run(x, packed, set);
    for (std::int64_t i = 0; i < std::ssize(y); ++i) {
      if (std::abs(y[i] - expected[i].first) <= expected[i].second) continue;
      ADD_FAILURE() << concatenate(set, ": ", packed.layout, " at row ", i / info.n, " of ", x.rows,
                                   ", channel ", i % info.n, ": got ", y[i], ", expected ",
                                   expected[i].first);
      break;
    }
  }
  return y;
}

void check(std::int64_t m, const QuantizedWeight& weight) {
  const Packed packed(weight);
  const std::vector<float> x = normal_values(m * weight.info.k, static_cast<std::uint32_t>(m));
  EXPECT_EQ(check(Tokens(x, packed), weight, packed),
            run({view_of(x, weight.info.k), packed.view()}, "portable"));
}

TEST(QuantizeActivations, RoundsTiesToEvenAndMarksRowsThatAreNotFinite) {
  const float infinity = std::numeric_limits<float>::infinity();
  const std::vector<float> x = {-6, 24, 1, 3, 0, 0, 0, 0, 1, infinity, 2, 3};
  const Tokens tokens(x, Packed(random_weight("w4a4-azp", 1, 4)));
  EXPECT_EQ(std::vector<std::int8_t>(tokens.codes, tokens.codes + 12),
            (std::vector<std::int8_t>{-8, 7, -5, -3, -8, -8, -8, -8, 0, 0, 0, 0}));
  EXPECT_EQ(std::vector(tokens.zero_points, tokens.zero_points + 3), (std::vector{-5, -8, 0}));
  EXPECT_EQ(std::vector(tokens.scales, tokens.scales + 2), (std::vector{2.0F, 0x1p-126F}));
  EXPECT_TRUE(std::isnan(tokens.scales[2]));
}

TEST(QuantizeActivations, ClipsToAStaticScaleThatSurvivesPacking) {
  QuantizedWeight weight = random_weight("w8a8-as-azp", 33, 4);
  weight.input_scale = {0.5F};
  weight.input_zero_point = {-20};
  const Packed packed(weight);
  const Tokens tokens(std::vector<float>{-1000, 1000, 0, 1.25F}, packed);
  EXPECT_EQ(std::vector<std::int8_t>(tokens.codes, tokens.codes + 4),
            (std::vector<std::int8_t>{-128, 127, -20, -18}));
  QuantizedWeight unpacked(weight.info);
  unpack(packed.view(), unpacked.buffers());
  EXPECT_EQ(unpacked, weight);
}

TEST(QuantizeActivations, RefusesBuffersThatDoNotSuitTheScheme) {
  const std::vector<float> x(4);
  std::array<std::uint8_t, 4> codes{};
  float scale = 0;
  std::int32_t zero_point = 0;
  const auto with = [&](const char* scheme, ActivationBuffers out) {
    return [=] {
      quantize_activations(view_of(x, 4), Packed(random_weight(scheme, 1, 4)).view(), out, {});
    };
  };
  EXPECT_TRUE(refuses(with("w4a16", {codes.data(), &scale}), {"quantised activations, got w4a16"}));
  EXPECT_TRUE(refuses(with("w4a8", {codes.data()}), {"scales of x must have data"}));
  EXPECT_TRUE(
      refuses(with("w4a8-azp", {codes.data(), &scale}), {"zero points of x must have data"}));
  EXPECT_TRUE(refuses(with("w4a8", {codes.data(), &scale, &zero_point}), {"-azp, got w4a8"}));
}

TEST(CpuQuantized, TakesEveryHeightOfTile) {
  for (const char* scheme : kIntegerSchemes) {
    const QuantizedWeight weight = random_weight(scheme, 33, 300);
    for (int m = 1; m <= 25; ++m) check(m, weight);
  }
}

TEST(CpuQuantized, TakesOneRowThroughSeveralPanelsAtOnce) {
  for (const char* scheme : kIntegerSchemes) check(1, random_weight(scheme, 330, 300));
}

TEST(CpuQuantized, TakesSeveralBandsAndPasses) {
  for (const int m : {240, 241, 500}) check(m, random_weight("w4a8-g32-zp-azp", 70, 64));
  check(301, random_weight("w8a8-g128-azp", 2, 28672));
}

// The second pass is one row, which takes several panels at once.
TEST(CpuQuantized, TakesSeveralBandsAndThenOneRow) {
  constexpr std::int64_t kK = 28672;
  constexpr std::int64_t kM = 6 * 48 + 1;
  const Packed packed(random_weight("w4a8-g128-azp", 128, kK));
  const std::vector<float> x = normal_values(kM * kK, 1);
  const std::vector<float> y = run({view_of(x, kK), packed.view()}, "", 1);
  EXPECT_EQ(run({view_of(std::span(x).last(kK), kK), packed.view()}, ""),
            std::vector(y.end() - 128, y.end()));
}

// Those of over 4 bits take several blocks of expanded codes, and the last of them is short.
TEST(CpuQuantized, TakesMinimumsAndTwoLevelsOfScales) {
  for (const std::string& scheme : gguf_schemes("a8")) {
    check(1, random_weight(scheme, 170, 768));
    for (const int m : {2, 15}) check(m, random_weight(scheme, 33, 768));
  }
  for (const char* scheme : {"w4a4-g32-min-k8-azp", "w6a8-g16-k8-azp", "w8a8-min-azp",
                             "w2a8-g16-min", "wiq4a8-g64-azp", "w4afp8-g32-min-k8"}) {
    for (const int m : {1, 7}) check(m, random_weight(scheme, 3, 4352));
  }
}

// Alone, its kernel reads the weight as it is stored. In a batch, it reads what was expanded.
TEST(CpuQuantized, GivesARowOfACompactWeightTheSameBitsInAnyBatch) {
  constexpr std::int64_t kN = 70;
  constexpr std::int64_t kK = 4352;  // It is more than the longest block.
  const std::vector<float> x = normal_values(2 * kK, 7);
  for (const std::string& scheme : gguf_schemes("a8")) {
    const Packed packed(random_weight(scheme, kN, kK));
    for (const std::string_view set : cpu::instruction_sets()) {
      const std::vector<float> both = run({view_of(x, kK), packed.view()}, set);
      EXPECT_EQ(run({view_of(std::span(x).last(kK), kK), packed.view()}, set, 1),
                std::vector(both.end() - kN, both.end()))
          << scheme << " on " << set;
    }
  }
}

// One group is summed as one run, which under a group_index has any number of slots of any size.
TEST(CpuQuantized, TakesOneGroupInAnyNumberOfSlots) {
  for (const char* scheme :
       {"w4a8-g128", "w3a4-g128-zp", "w2a8-g128-azp", "w4a8-g128-zp-azp", "w8a8-g128",
        "w8a8-g128-zp-azp", "w4a8-g128-fzp", "w4afp8-g128", "w5a8-g128-azp"}) {
    for (const int k : kOddSlotColumns) {
      const QuantizedWeight weight = random_weight(scheme, 33, k, FloatType::kFloat16, 1);
      for (const int m : {1, 2, 11}) check(m, weight);
    }
    check(1, random_weight(scheme, 330, 80, FloatType::kFloat16, 1));
  }
}

// Each half of the run then ends inside a slot.
TEST(CpuQuantized, HalvesALongRunOfAnOddNumberOfSlots) {
  const QuantizedWeight weight =
      random_weight("w8a8-g128-zp-azp", 2, kMaxQuantizedInputs / 2 + 1, FloatType::kFloat16, 1);
  const PackedLayout layout = Packed(weight).layout;
  ASSERT_EQ(layout.slots % 2, 1);
  ASSERT_EQ(cpu::count_runs(layout), 2);
  for (const int m : {1, 3}) check(m, weight);
}

TEST(CpuQuantized, TakesSparseWeights) {
  for (const char* scheme :
       {"w4a8-2of4", "w4a8-g20-zp-azp-2of4", "w8a8-2of4", "w8a8-g32-zp-2of4", "wfp8afp8-2of4",
        "w2a8-2of4", "w3a8-g16-zp-2of4", "w5a8-g32-2of4", "w6a8-g64-zp-azp-2of4"}) {
    for (const int m : {1, 14}) check(m, random_weight(scheme, 35, 600));
  }
}

TEST(CpuQuantized, TakesRandomSchemesShapesAndTypes) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 150; ++trial) {
    std::string scheme = concatenate("w", std::array{2, 3, 4, 5, 6, 8}.at(random() % 6), "a8-g");
    scheme += std::to_string(trial % 2 == 0 ? up_to(200) : 16 * up_to(20));
    scheme += std::array{"", "-zp", "-fzp", "-min"}.at(random() % 4);
    const ChannelScales use =
        scheme.ends_with("-min") ? ChannelScales::kNone : kChannelScales.at(trial / 6 % 3);
    scheme += random() % 2 == 0 ? "" : "-azp";
    const int n = up_to(100);
    const int k = up_to(700);
    const int indexed_groups = trial % 3 == 0 ? up_to(trial % 9 == 0 ? 40 : 2) : 0;
    check(up_to(20),
          random_weight(scheme, n, k, kFloatTypes.at(trial / 2 % 3), indexed_groups, use));
  }
}

TEST(CpuQuantized, TakesFp8OnEitherSide) {
  for (const char* scheme :
       {"wfp8afp8", "wfp8afp8-g128-ag128", "w4afp8-g32", "wfp8a8-azp", "w8afp8"}) {
    for (const int m : {1, 14}) check(m, random_weight(scheme, 33, 300));
  }
}

TEST(CpuQuantized, NeitherSaturatesNorOverflowsOnTheLargestCodes) {
  for (const char* scheme : {"w4a8", "w4a8-zp-azp", "w8a8", "w8a8-zp", "w8a8-azp", "w8a8-zp-azp",
                             "w6a8-zp-azp", "w8a8-min", "w8a8-min-azp"}) {
    for (const std::int64_t k : {kMaxQuantizedInputs / 2, kMaxQuantizedInputs}) {
      QuantizedWeight weight = random_weight(scheme, 2, k);
      const auto top = static_cast<std::uint8_t>(largest_code(weight.info.scheme.weight));
      std::fill_n(std::fill_n(weight.codes.begin(), k, top), k, 0);
      if (weight.info.scheme.zero_points == ZeroPoints::kInteger) weight.zero_points = {0, top};
      const Packed packed(weight);
      const Tokens x(normal_values(2 * k, 1), packed);
      std::fill_n(std::fill_n(x.codes, k, 0x80), k, 0x7F);
      if (x.zero_points != nullptr) std::ranges::copy(std::array{127, -128}, x.zero_points);
      check(x, weight, packed);
    }
  }
}

TEST(CpuQuantized, RoundsYToInt8AfterTheBiasAndActivation) {
  constexpr std::int64_t kM = 14;
  constexpr std::int64_t kN = 45;
  constexpr std::int64_t kK = 70;
  const Packed packed(random_weight("w8a8-azp", kN, kK));
  const Tokens x(normal_values(kM * kK, 1), packed);
  const GuardedBytes bias(to_bytes(normal_values(kN, 2), kFloat));
  for (const Activation activation : {Activation::kNone, Activation::kRelu}) {
    for (const std::string_view set : cpu::instruction_sets()) {
      const GuardedBytes y(kM * kN);
      LinearCall call{
          {nullptr, kFloat, kM, kK},         packed.view(), bias.data(), activation, y.data(),
          {x.codes, x.scales, x.zero_points}};
      std::vector<std::int8_t> expected;
      for (const float value : run(call, set)) {
        expected.push_back(
            static_cast<std::int8_t>(std::clamp(std::nearbyint(value * 128) - 9, -128.0F, 127.0F)));
      }
      ASSERT_GT(std::ranges::count(expected, 127), 0);
      call.output_scale = {0x1p-7F, -9};
      cpu::linear(gemm_of(call), {.parallel_for = threads(2)}, set);
      EXPECT_TRUE(std::ranges::equal(y.bytes(), std::as_bytes(std::span(expected)))) << set;
    }
  }
}

TEST(CpuQuantized, RefusesAnInt8YThatItCannotMake) {
  const Packed packed(random_weight("w8a8", 3, 2));
  const std::vector<float> x = {1, 2, 3, std::numeric_limits<float>::quiet_NaN()};
  std::array<std::int8_t, 6> y{};
  const auto with = [&](OutputScale scale) {
    return [&, scale] {
      linear({.x = view_of(x, 2), .weight = packed.view(), .y = y.data(), .output_scale = scale},
             {});
    };
  };
  EXPECT_TRUE(refuses(with({0, 0}), {"scale of y", "got 0"}));
  EXPECT_TRUE(refuses(with({1, 128}), {"zero point of y", "got 128"}));
  EXPECT_TRUE(refuses(with({1, 0}), {"cannot hold NaN", "row 1"}));

  if (!kHasCuda) return;
  const PackedLayout layout = plan_layout(packed.layout.info, {}, DeviceFamily::kCuda);
  const std::vector<std::byte> bytes(packed_bytes(layout));
  const LinearCall call{.x = {nullptr, FloatType::kFloat16, 0, 2},
                        .weight = {layout, bytes},
                        .output_scale = OutputScale{}};
  EXPECT_TRUE(refuses([&] { linear(call, {.family = DeviceFamily::kCuda}); },
                      {"on cuda, y must have x's type"}));
}

// Scaling by a power of two is exact, so it does not matter which sets fuse it with the addition.
TEST(CpuQuantized, GivesARowTheSameBitsOnAnySetInAnyBatchOnAnyThreads) {
  constexpr std::int64_t kN = 70;
  constexpr std::int64_t kK = 1000;
  const std::vector<float> x = normal_values(41 * kK, 6);
  for (const char* scheme : kIntegerSchemes) {
    QuantizedWeight weight = random_weight(scheme, kN, kK);
    for (int i = 0; i < kN * weight.info.groups; ++i) {
      store_scale(weight.scales.data(), weight.info.scale_type, i, std::ldexp(1.0F, i % 23 - 11));
    }
    const Packed packed(weight);
    const std::vector<float> whole = run({view_of(x, kK), packed.view()}, "portable", 1);
    for (const std::string_view set : cpu::instruction_sets()) {
      EXPECT_EQ(run({view_of(x, kK), packed.view()}, set, 7), whole) << scheme << " on " << set;
      EXPECT_EQ(run({view_of(std::span(x).last(kK), kK), packed.view()}, set),
                std::vector(whole.end() - kN, whole.end()))
          << scheme << " on " << set;
    }
  }
}

}  // namespace
}  // namespace needlefish
