// A short, seeded run of the fuzzer's targets. `make fuzz` is the long, guided one.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "tests/cpp/fuzz/fuzz_targets.h"

namespace needlefish::testing_support {
namespace {

TEST(Fuzz, EachTargetSurvivesRandomBytesAndAcceptsSome) {
  std::mt19937 random(0);
  for (int target = 0; target < kFuzzTargets; ++target) {
    int accepted = 0;
    for (int round = 0; round < 300; ++round) {
      std::vector<std::uint8_t> input(2 + random() % 100);
      for (std::uint8_t& byte : input) byte = random();
      input[0] = target;
      accepted += static_cast<int>(fuzz(input));
    }
    EXPECT_GE(accepted, 5) << "target " << target;
  }
}

}  // namespace
}  // namespace needlefish::testing_support
