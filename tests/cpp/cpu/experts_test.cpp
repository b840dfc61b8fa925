// grouped_linear against linear on each expert, among guard pages.
#include "needlefish/experts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/errors.h"
#include "cpu/backend.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

constexpr std::int64_t kN = 70;
constexpr std::int64_t kK = 136;
constexpr std::int64_t kRows = 20;
constexpr FloatType kType = FloatType::kBFloat16;

// They need different numbers of slots.
std::vector<QuantizedWeight> three_experts(std::string_view scheme) {
  std::vector experts(3, random_weight(scheme, kN, kK, FloatType::kFloat16, 5));
  std::ranges::fill(experts[0].group_index, 4);
  std::ranges::reverse(experts[1].codes);
  return experts;
}

PackedLayout layout_of(const std::vector<QuantizedWeight>& experts) {
  std::vector<QuantizedView> views(experts.size());
  std::ranges::transform(experts, views.begin(), &QuantizedWeight::view);
  return plan_layout(views, DeviceFamily::kCpu);
}

struct Layer {
  explicit Layer(const std::vector<QuantizedWeight>& weights)
      : layout(layout_of(weights)), memory(weights.size() * expert_stride(layout)) {
    for (std::size_t index = 0; index < weights.size(); ++index) {
      pack(weights[index].view(), layout,
           memory.bytes().subspan(index * expert_stride(layout), packed_bytes(layout)));
    }
  }

  [[nodiscard]] ExpertsView view() const { return {layout, memory.bytes()}; }

  PackedLayout layout;
  GuardedBytes memory;
};

class GroupedLinear : public testing::Test {
 protected:
  GuardedBytes x_{to_bytes(normal_values(kRows * kK, 1), kType)};
  GuardedBytes bias_{to_bytes(normal_values(3 * kN, 2), kType)};
  MatrixView rows_{x_.data(), kType, kRows, kK, kK};
  Context context_{.parallel_for = threads(3), .batch_invariant = true};
};

TEST_F(GroupedLinear, GivesEachRowTheBitsThatItHasAlone) {
  constexpr std::int64_t kRowSize = kN / 2 * size_of(kType);
  const std::vector<std::int32_t> offsets = {1, 4, 18};
  for (const std::string_view scheme :
       {"w4a16-g32-zp", "w4a8-g32-azp", "w8a8-g32", "w3a16-g32-min", "w6a8-g32-min"}) {
    const Layer layer(three_experts(scheme));
    for (const std::string_view set : cpu::instruction_sets()) {
      SCOPED_TRACE(concatenate(scheme, " on ", set));
      const GuardedBytes y(kRows * kRowSize);
      cpu::grouped_linear({rows_,
                           layer.view(),
                           offsets.data(),
                           y.data(),
                           {.epilogue = {bias_.data(), Activation::kSwiglu}}},
                          context_, set);
      std::vector<std::byte> expected(y.bytes().size());
      for (std::int64_t row = 0; row < offsets.back(); ++row) {
        const std::int64_t expert = std::ranges::upper_bound(offsets, row) - offsets.begin();
        cpu::linear(
            {{x_.data() + row * kK * size_of(kType), kType, 1, kK, kK},
             layer.view()[expert],
             &expected[row * kRowSize],
             {.epilogue = {bias_.data() + expert * kN * size_of(kType), Activation::kSwiglu}}},
            context_, set);
      }
      EXPECT_TRUE(std::ranges::equal(y.bytes(), expected));
    }
  }
}

TEST_F(GroupedLinear, RefusesBadOffsetsBeforeItWrites) {
  const Layer layer(three_experts("w4a16-g32"));
  const GuardedBytes y(kRows * kN * size_of(kType));
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{4, 3, 5}, {1, 2, kRows + 1}, {-1, 0, 0}}) {
    const GroupedCall call{
        .x = rows_, .experts = layer.view(), .offsets = offsets.data(), .y = y.data()};
    EXPECT_TRUE(refuses([&] { grouped_linear(call, context_); }, {"offsets must not decrease"}));
  }
  EXPECT_EQ(std::ranges::count(y.bytes(), GuardedBytes::kPoison), std::ssize(y.bytes()));
}

TEST(Experts, MustBeAlike) {
  const std::vector experts = {random_weight("w4a16", 8, 32), random_weight("w4a16", 9, 32)};
  EXPECT_TRUE(refuses([&] { layout_of(experts); }, {"must agree", "for expert 1"}));
  EXPECT_TRUE(refuses([] { layout_of({}); }, {"from 1 to 4096 experts, got 0"}));
}

}  // namespace
}  // namespace needlefish
