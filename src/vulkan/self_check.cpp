#include "vulkan/self_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <stdexcept>

#include "core/errors.h"
#include "core/float_bits.h"
#include "needlefish/quantize.h"
#include "vulkan/host_call.h"

namespace needlefish::vulkan {
namespace {

struct Trial {
  std::string_view scheme;
  FloatType type;
  std::int64_t rows;
  Activation activation;
  bool has_norm = false;
};

constexpr std::array kTrials{
    Trial{"w4a16-g32-zp", FloatType::kFloat16, 1, Activation::kSwiglu},
    Trial{"w8a16-g32", FloatType::kFloat16, 70, Activation::kNone},
    Trial{"w16a16", FloatType::kFloat32, 19, Activation::kGelu, /*has_norm=*/true},
    Trial{"w8a8-zp", FloatType::kFloat32, 3, Activation::kRelu},
    Trial{"w4a8-g32-azp", FloatType::kFloat32, 37, Activation::kNone},
};

// Neither fills its last tile, and K is long enough to be split.
constexpr std::int64_t kChannels = 138;
constexpr std::int64_t kInputs = 1060;

// The weights are so small that the 8-bit ones have subnormal float16 scales.
constexpr float kWeightSize = 0x1p-8F;

std::vector<std::byte> random_floats(std::int64_t count, FloatType type, float size) {
  std::minstd_rand random(count);
  std::uniform_real_distribution<float> uniform(-size, size);
  std::vector<std::byte> bytes(count * size_of(type));
  for (std::int64_t i = 0; i < count; ++i) store_float(bytes.data(), type, i, uniform(random));
  return bytes;
}

// The largest difference, as a fraction of the largest expected value. It is NaN if a result is.
float relative_error(std::span<const std::byte> found, std::span<const std::byte> expected,
                     FloatType type) {
  float error = 0;
  float largest = 0;
  for (std::int64_t i = 0; i < std::ssize(found) / size_of(type); ++i) {
    const float wanted = load_float(expected.data(), type, i);
    const float difference = std::abs(load_float(found.data(), type, i) - wanted);
    if (std::isnan(difference)) return difference;
    error = std::max(error, difference);
    largest = std::max(largest, std::abs(wanted));
  }
  return error / largest;
}

std::string run_trial(Queue& queue, const Trial& trial) {
  const FloatType type = trial.type;
  const std::vector floats = random_floats(kChannels * kInputs, type, kWeightSize);
  const QuantizedWeight weight =
      quantize({floats.data(), type, kChannels, kInputs, kInputs}, Scheme::parse(trial.scheme));
  const std::vector x = random_floats(trial.rows * kInputs, type, 16);
  const std::vector bias = random_floats(kChannels, type, 1);
  const std::vector norm_weight = random_floats(kInputs, type, 16);
  needlefish::LinearCall call{.x = {x.data(), type, trial.rows, kInputs, kInputs},
                              .bias = bias.data(),
                              .activation = trial.activation};
  if (trial.has_norm) call.norm = {norm_weight.data(), 1e-5F};

  const auto run_on = [&](DeviceFamily family) {
    const PackedLayout layout = plan_layout(weight.info, {}, family);
    std::vector<std::byte> packed(packed_bytes(layout));
    pack(weight.view(), layout, packed);
    const std::int64_t count = trial.rows * output_columns(kChannels, trial.activation);
    std::vector y(count * size_of(type), std::byte{0xFF});  // It starts as NaN.
    call.weight = {layout, packed};
    call.y = y.data();
    family == DeviceFamily::kCpu ? linear(call, {}) : run_from_host(queue, call);
    return y;
  };
  const std::vector expected = run_on(DeviceFamily::kCpu);
  const float error = relative_error(run_on(DeviceFamily::kVulkan), expected, type);

  const Driver& driver = queue.driver();
  const Tiling tiling = choose_tiling({call.weight.layout, type, trial.rows}, driver.traits);
  std::string layer = concatenate(trial.scheme, " in ", type, ", M = ", trial.rows, ": ", tiling);
  if (!(error <= (type == FloatType::kFloat32 ? 0x1p-16F : 0x1p-9F))) {
    throw std::runtime_error(concatenate("vulkan: ", driver.name, " failed the self-check, so it ",
                                         "will not be used: ", layer, " had an error of ", error));
  }
  return layer;
}

}  // namespace

std::vector<std::string> self_check(Queue& queue) {
  std::vector<std::string> lines;
  lines.reserve(kTrials.size());
  for (const Trial& trial : kTrials) lines.push_back(run_trial(queue, trial));
  return lines;
}

}  // namespace needlefish::vulkan
