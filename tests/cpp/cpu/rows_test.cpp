// Calls use the passes over rows of the set in use. These tests hold the other sets to its bits.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "cpu/row_kernels.h"
#include "tests/cpp/support/support.h"

namespace needlefish::cpu {
namespace {

using namespace testing_support;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::int64_t kCount = 7 * kPanelChannels;

const RowKernels& kernels_of(std::string_view set) {
  return *find_instruction_set(set).floats->rows;
}

TEST(RowKernels, FindAnExtremeOrANanOfEitherSignAtAnyPlace) {
  for (const std::string_view set : instruction_sets()) {
    for (std::int64_t place = 0; place < 83; ++place) {
      const auto with = [&](float value) {
        std::vector<float> values(83, 1);
        values[place] = value;
        return kernels_of(set).find_extremes(values.data(), std::ssize(values));
      };
      EXPECT_TRUE(with(2).low == 0 && with(2).high == 2) << set;
      EXPECT_TRUE(with(-3).low == -3 && with(-3).high == 1) << set;
      EXPECT_TRUE(std::isnan(with(kNan).high) && std::isnan(with(-kNan).low)) << set;
    }
  }
}

TEST(RowKernels, GiveTheSameCodesInEverySet) {
  const std::vector<float> values = normal_values(kCount - 1, 1);
  const auto codes_of = [&](const RowKernels& kernels) {
    std::vector<std::uint8_t> codes(values.size());
    kernels.encode(values.data(), std::ssize(values), {97.3F, -5, -128, 127}, codes.data());
    return codes;
  };
  for (const std::string_view set : instruction_sets()) {
    EXPECT_EQ(codes_of(kernels_of(set)), codes_of(row_kernels())) << set;
  }
}

TEST(RowKernels, GiveTheSameOutputsInEverySet) {
  const std::vector<float> bias = normal_values(kPanelChannels, 2);
  const std::vector<float> token_scales{0.01F, 0.3F, 1, 3.7F, 11, 90, 1e30F};
  const auto outputs_of = [&](const RowKernels& kernels, Activation activation) {
    std::vector<float> values = normal_values(kCount, 1);
    kernels.scale(values.data(), std::ssize(token_scales), token_scales.data(), bias.data(),
                  {reinterpret_cast<std::byte*>(values.data()), kWordRowBytes, kWordRowBytes});
    kernels.activate(values.data(), std::ssize(token_scales), activation);
    return values;
  };
  for (int index = 0; index <= static_cast<int>(Activation::kSwigluLimit10); ++index) {
    const auto activation = static_cast<Activation>(index);
    for (const std::string_view set : instruction_sets()) {
      EXPECT_EQ(outputs_of(kernels_of(set), activation), outputs_of(row_kernels(), activation))
          << set << " with activation " << index;
    }
  }
}

}  // namespace
}  // namespace needlefish::cpu
