// The shaders against float64. Each new scheme or tiling compiles a pipeline, which is most of what
// a test costs, so the cases share them.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <vector>

#include "core/errors.h"
#include "core/float_bits.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "tests/cpp/support/support.h"
#include "tests/cpp/vulkan/device/test_device.h"
#include "vulkan/host_call.h"

namespace needlefish {
namespace {

using namespace testing_support;
using vulkan::Tiling;

constexpr FloatType kFloat = FloatType::kFloat32;
constexpr FloatType kHalf = FloatType::kFloat16;
constexpr FloatType kBrain = FloatType::kBFloat16;

constexpr const char* kFewRows = "few_rows:2x16:2x2:s4:r1:d1:p1";
constexpr const char* kTiled = "tiled:8x16:2x4:s1:r1:d1:p1";

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double activate(Activation activation, double value, double up) {
  const double gelu = value * std::erfc(-value / std::numbers::sqrt2) / 2;
  const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3));
  const double below_7 = std::min(value, 7.0);
  const double below_10 = std::min(value, 10.0);
  // clang-format off
  switch (activation) {
    case Activation::kNone:          break;
    case Activation::kRelu:          return std::max(value, 0.0);
    case Activation::kSilu:          return value * sigmoid(value);
    case Activation::kGelu:          return gelu;
    case Activation::kRelu2:         return std::pow(std::max(value, 0.0), 2);
    case Activation::kSwiglu:        return value * sigmoid(value) * up;
    case Activation::kGeglu:         return gelu * up;
    case Activation::kGegluTanh:     return value * (1 + std::tanh(inner)) / 2 * up;
    case Activation::kSwigluClamped: return below_7 * sigmoid(1.702 * below_7) * (std::clamp(up, -7.0, 7.0) + 1);
    case Activation::kSwigluLimit10: return below_10 * sigmoid(below_10) * std::clamp(up, -10.0, 10.0);
  }
  // clang-format on
  return value;
}

// A layer with random operands, which a test may change before it checks the result.
struct Layer {
  Layer(std::string_view scheme, FloatType scale_type, FloatType x_type, std::int64_t m,
        std::int64_t channels, std::int64_t inputs)
      : weight(random_weight(scheme, channels, inputs, scale_type)),
        type(x_type),
        rows(m),
        n(channels),
        k(inputs) {
    for (float& scale : weight.input_scale) scale = 0.02F;  // The largest values are out of range.
    for (std::int32_t& zero_point : weight.input_zero_point) zero_point = -9;
  }

  std::vector<float> run(vulkan::Queue& queue, const std::optional<Tiling>& tiling) const {
    const PackedLayout layout = plan_layout(weight.info, {}, DeviceFamily::kVulkan);
    std::vector<std::byte> packed(packed_bytes(layout));
    pack(weight.view(), layout, packed);
    const std::array arrays{to_bytes(x, type), to_bytes(bias, type), to_bytes(residual, type),
                            to_bytes(norm_weight, type)};
    std::vector<float> y(rows * output_columns(n, activation));
    std::vector bytes(y.size() * size_of(type), GuardedBytes::kPoison);
    LinearCall call{.x = {arrays[0].data(), type, rows, k, k},
                    .weight = {layout, packed},
                    .bias = arrays[1].data(),
                    .activation = activation,
                    .y = bytes.data(),
                    .residual = arrays[2].data()};
    if (!norm_weight.empty()) call.norm = {arrays[3].data(), kEpsilon};
    vulkan::run_from_host(queue, call, tiling);
    load_floats(bytes.data(), type, 0, 1, y);
    return y;
  }

  // What the weight multiplies. If x is quantised, these are the CPU's codes.
  [[nodiscard]] std::vector<double> exact_x() const {
    std::vector<double> values(x.size());
    std::ranges::transform(x, values.begin(), [&](float value) { return round_to(type, value); });
    for (std::int64_t row = 0; row < rows && !norm_weight.empty(); ++row) {
      double squares = 0;
      for (std::int64_t i = 0; i < k; ++i) squares += std::pow(values[row * k + i], 2);
      const double root = std::sqrt(squares / static_cast<double>(k) + kEpsilon);
      for (std::int64_t i = 0; i < k; ++i)
        values[row * k + i] *= round_to(type, norm_weight[i]) / root;
    }
    const Scheme& scheme = weight.info.scheme;
    if (!quantizes_activations(scheme)) return values;
    std::vector<std::uint8_t> codes(x.size());
    std::vector<float> scales(rows);
    std::vector<std::int32_t> zero_points(rows);
    quantize_activations(
        {to_bytes(x, type).data(), type, rows, k, k}, Packed(weight).view(),
        {codes.data(), scales.data(), scheme.activation_zero_points ? zero_points.data() : nullptr},
        {});
    for (std::int64_t i = 0; i < rows * k; ++i) {
      values[i] = (static_cast<std::int8_t>(codes[i]) - zero_points[i / k]) * double{scales[i / k]};
    }
    return values;
  }

  // `term_error` bounds the relative error of one term of a sum.
  void expect_exact(std::span<const float> y, double term_error) const {
    const std::vector<double> inputs = exact_x();
    const std::vector<double> weights = exact_values(weight);
    const auto sum_and_error = [&](std::int64_t row, std::int64_t channel) {
      double sum = round_to(type, bias[channel]);
      double magnitude = std::abs(sum);
      for (std::int64_t i = 0; i < k; ++i) {
        const double term = inputs[row * k + i] * weights[channel * k + i];
        sum += term;
        magnitude += std::abs(term);
      }
      return std::pair(sum, term_error * magnitude);
    };
    const std::int64_t step = is_gated(activation) ? 2 : 1;
    for (std::int64_t i = 0; i < std::ssize(y); ++i) {
      const auto [value, error] = sum_and_error(i * step / n, i * step % n);
      const auto [up, up_error] = sum_and_error(i * step / n, i * step % n + step - 1);
      const double expected =
          activate(activation, value, up) + (residual.empty() ? 0 : round_to(type, residual[i]));
      if (std::isnan(expected)) {
        ASSERT_TRUE(std::isnan(y[i])) << "at " << i << ", got " << y[i];
        continue;
      }
      // No activation is steeper than this, in either of its arguments.
      const double slope =
          activation == Activation::kNone ? 0.5 : 2 + std::abs(value) + std::abs(up);
      ASSERT_NEAR(y[i], expected,
                  slope * (error + up_error) + unit_roundoff(type) * std::abs(expected) +
                      smallest_positive(type))
          << "at " << i;
    }
  }

  static constexpr float kEpsilon = 0.25F;

  QuantizedWeight weight;
  FloatType type;
  std::int64_t rows;
  std::int64_t n;
  std::int64_t k;
  std::vector<float> x = normal_values(rows * k, 1);
  std::vector<float> bias = normal_values(n, 2);
  std::vector<float> residual;
  std::vector<float> norm_weight;
  Activation activation = Activation::kNone;
};

class VulkanLinear : public VulkanTest {
 protected:
  // An empty `tiling` leaves the choice to the back end.
  static void check(const Layer& layer, std::string_view tiling = {}) {
    const PackedLayout layout = plan_layout(layer.weight.info, {}, DeviceFamily::kVulkan);
    const Tiling used = tiling.empty() ? choose_tiling({layout, layer.type, layer.rows}, traits())
                                       : Tiling::parse(tiling);
    SCOPED_TRACE(concatenate(layout, " in ", layer.type, ", M = ", layer.rows, ", ", used));
    double term_error = 8 * unit_roundoff(kFloat);
    if (used.kernel == vulkan::Kernel::kMatrix) term_error += unit_roundoff(kHalf);
    if (!layer.norm_weight.empty()) term_error += 2 * unit_roundoff(layer.type);
    layer.expect_exact(layer.run(queue(), used), term_error);
  }
};

struct Decoder {
  const char* scheme;
  FloatType scale_type;
  FloatType type;
};

TEST_F(VulkanLinear, EveryDecoderInBothKernels) {
  for (const auto& [scheme, scale_type, type] : {Decoder{"w4a16-g32", kHalf, kHalf},
                                                 {"w4a16-g16-zp", kFloat, kBrain},
                                                 {"w8a16-g64-zp", kBrain, kFloat},
                                                 {"w16a16", kFloat, kFloat},
                                                 {"w16a16", kHalf, kHalf},
                                                 {"w16a16", kBrain, kFloat},
                                                 {"w4a8-g32-azp", kBrain, kFloat},
                                                 {"w4a8-g16-zp", kHalf, kHalf},
                                                 {"w8a8-zp-as-azp", kFloat, kBrain}}) {
    for (const char* tiling : {kFewRows, kTiled})
      check({scheme, scale_type, type, 11, 37, 300}, tiling);
  }
}

TEST_F(VulkanLinear, Int8WithoutDotProducts) {
  traits().has_dot_product = false;
  check({"w8a8", kHalf, kFloat, 3, 37, 300}, kFewRows);
  check({"w8a8-g16-zp-azp", kHalf, kFloat, 11, 37, 300}, kTiled);
}

TEST_F(VulkanLinear, AnyShapeAndSizeOfGroup) {
  for (const char* tiling : {kFewRows, kTiled}) {
    for (const int size : {1, 3, 32, 33, 160}) {
      check({"w4a16", kHalf, kHalf, size % 7, 1 + size / 2, size}, tiling);
      check({"w4a8-as", kBrain, kHalf, 1 + size % 5, size, 161 - size}, tiling);
    }
    for (const char* scheme : {"w4a16-g30", "w4a16-g96", "w4a16-g256", "w4a16-b8x32"}) {
      check({scheme, kHalf, kHalf, 3, 17, 290}, tiling);
    }
    for (const char* scheme : {"w4a8-g7-zp-azp", "w4a8-g48-zp"})
      check({scheme, kHalf, kFloat, 3, 17, 101}, tiling);
    check({"w4a16-g32", kHalf, kHalf, 0, 16, 64}, tiling);
  }
}

TEST_F(VulkanLinear, TheTilingsThatItChooses) {
  traits().kind = vulkan::DeviceKind::kDiscrete;  // It then uses matrices.
  traits().cores = 128;                           // It then splits K the most.
  for (const int rows : {1, 7, 17, 33, 130}) check({"w4a16-g32", kHalf, kHalf, rows, 130, 1088});
  for (const int rows : {2, 65}) check({"w4a8-g32-azp", kBrain, kFloat, rows, 70, 1088});
}

TEST_F(VulkanLinear, EveryActivationWithNormAndResidual) {
  for (int number = 0; number <= static_cast<int>(Activation::kSwigluLimit10); ++number) {
    for (const bool is_half : {false, true}) {
      Layer layer = is_half ? Layer("w4a16-g32", kHalf, kHalf, 3, 38, 96)
                            : Layer("w16a16", kFloat, kFloat, 3, 38, 70);
      layer.activation = static_cast<Activation>(number);
      layer.residual = normal_values(3 * output_columns(38, layer.activation), 3);
      if (!is_half || number == 0) layer.norm_weight = normal_values(layer.k, 4);
      layer.x[layer.k] =
          std::numeric_limits<float>::quiet_NaN();  // It must spoil only its own row.
      check(layer, is_half ? "tiled:8x16:2x4:s1:r1:d1:p2" : kFewRows);
    }
  }
}

TEST_F(VulkanLinear, QuantizesAnyRangeAsTheCpuDoes) {
  for (const char* scheme : {"w4a8-g32", "w4a8-g32-azp"}) {
    Layer layer(scheme, kBrain, kFloat, 200, 4, 512);
    std::ranges::fill(layer.bias, 0);
    for (std::int64_t i = 0; i < std::ssize(layer.x); ++i) {
      const int row = static_cast<int>(i / layer.k);
      layer.x[i] =
          row == 0 ? 0 : std::ldexp(layer.x[i] + static_cast<float>(row % 11 - 5), row - 100);
    }
    layer.x[layer.k] = std::numeric_limits<float>::infinity();
    check(layer, kFewRows);
  }
}

TEST_F(VulkanLinear, RoundsYToNearestEven) {
  for (const FloatType type : {kHalf, kBrain}) {
    // Each y is a bias of 1 plus a multiple of a quarter of the gap between the floats there.
    Layer layer("w4a16-g16-zp", kFloat, type, 1, 16, 32);
    std::ranges::fill(layer.x, 0);
    std::ranges::fill(layer.bias, 1);
    std::ranges::fill(layer.weight.zero_points, 0);
    layer.x[0] = 1;
    const auto quarter = static_cast<float>(unit_roundoff(type) / 2);
    std::vector<float> expected;
    for (int channel = 0; channel < 16; ++channel) {
      layer.weight.codes[channel * layer.k] = channel;
      store_scale(layer.weight.scales.data(), ScaleType::kFloat32, 2 * channel, quarter);
      expected.push_back(round_to(type, 1 + static_cast<float>(channel) * quarter));
    }
    EXPECT_EQ(layer.run(queue(), Tiling::parse(kFewRows)), expected);
  }
}

TEST_F(VulkanLinear, QuantisesTiesToEven) {
  Layer layer("w4a8-g32-azp", kBrain, kHalf, 1, 75, 100);
  for (int i = 0; i < layer.k; ++i) layer.x[i] = static_cast<float>(i) - 49.5F;
  // These make the scale 1, and the zero point a tie too.
  layer.x.front() = -126.5F;
  layer.x.back() = 128.5F;
  check(layer, kFewRows);
}

TEST_F(VulkanLinear, CutsUpWhatExceedsTheDevicesLimits) {
  Layer layer("w4a8-g32-azp", kBrain, kHalf, 70, 75, 100);
  layer.residual = normal_values(layer.rows * layer.n, 3);
  traits().most_workgroups = 40;
  check(layer, kFewRows);
  traits().most_bound_bytes = 5000;  // It holds three panels, and eight rows of two parts' sums.
  traits().offset_alignment = std::min<std::int64_t>(traits().offset_alignment, 16);
  check(layer, "tiled:8x16:2x4:s1:r1:d1:p2");
  traits().most_bound_bytes = 1000;
  EXPECT_TRUE(refuses([&] { check(layer, kTiled); }, {"binds at most 1000 bytes"}));
}

class VulkanMatrices : public VulkanLinear {
 protected:
  void SetUp() override {
    if (!traits().fragment) GTEST_SKIP() << "The device has no cooperative matrices.";
  }

  // Four subgroups each take a square of fragments, with so many along a side. `split` is the
  // number of runs in a stage, of stages fetched ahead, and of parts.
  static std::string matrix_tiling(std::uint32_t side = 1, std::uint32_t split = 1) {
    const vulkan::Fragment fragment = traits().fragment.value_or(vulkan::Fragment{});
    const std::uint32_t rows = side * fragment.rows;
    const std::uint32_t channels = side * fragment.channels;
    return to_string(Tiling{vulkan::Kernel::kMatrix, 2 * rows, 2 * channels, rows, channels, 1,
                            split, split, split});
  }
};

TEST_F(VulkanMatrices, EveryDecoder) {
  for (const auto& [scheme, scale_type, type] : {Decoder{"w4a16-g32", kHalf, kHalf},
                                                 {"w4a16-g16-zp", kFloat, kHalf},
                                                 {"w8a16-zp", kBrain, kHalf},
                                                 {"w16a16", kHalf, kHalf}}) {
    check({scheme, scale_type, type, 35, 37, 330}, matrix_tiling());
  }
}

TEST_F(VulkanMatrices, SeveralFragmentsRunsAndParts) {
  check({"w4a16-g32", kHalf, kHalf, 67, 70, 330}, matrix_tiling(2));
  for (const int k : {32, 330, 400, 512})
    check({"w4a16-g32", kHalf, kHalf, 19, 36, k}, matrix_tiling(1, 2));
}

TEST_F(VulkanMatrices, TakesWeightsOutsideTheRangeOfFloat16) {
  for (const int exponent : {-22, 22}) {
    Layer layer("w8a16-zp", kBrain, kHalf, 5, 37, 64);
    for (int channel = 0; channel < layer.n; ++channel) {
      store_scale(layer.weight.scales.data(), ScaleType::kBFloat16, channel,
                  std::ldexp(0.01F, exponent));
    }
    for (float& value : layer.x) value = std::ldexp(value, exponent < 0 ? 12 : -13);
    std::ranges::fill(layer.bias, 0);
    check(layer, matrix_tiling());
  }
}

}  // namespace
}  // namespace needlefish
