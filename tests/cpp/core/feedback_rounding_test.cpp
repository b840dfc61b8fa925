// The inner loop of calibration. The Python tests compare it with its definition.
#include "core/feedback_rounding.h"

#include <gtest/gtest.h>

#include <vector>

#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

TEST(FeedbackRounding, PassesErrorsOnAndKeepsTheBestGrid) {
  // Two tiles of one row. Only the first has feedback, from its last column to its first.
  const std::vector<float> targets{1.3F, 2.4F, 1.3F, 2.4F};
  const std::vector<float> pivots{1, 1, 1, 1};
  const std::vector<float> feedback{0, 1, 0, 0, 0, 0, 0, 0};
  const std::vector<float> steps{8, 1, 1, 8};
  const std::vector<float> zero_points{8, 8, 8, 8};
  const Tiles tiles{.count = 2,
                    .rows = 1,
                    .columns = 2,
                    .grids = 2,
                    .targets = targets,
                    .pivots = pivots,
                    .feedback = feedback,
                    .steps = steps,
                    .zero_points = zero_points};
  std::vector<float> values(4);
  std::vector<std::int64_t> choices(2);
  round_tiles(WeightElement::kInt4, tiles, values, choices, threads(3));
  EXPECT_EQ(values, (std::vector<float>{10, 10, 9, 10}));
  EXPECT_EQ(choices, (std::vector<std::int64_t>{1, 0}));
}

}  // namespace
}  // namespace needlefish
