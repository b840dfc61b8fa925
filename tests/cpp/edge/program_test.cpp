// The delegate's blob and interpreter, with no ExecuTorch. tests/executorch has the rest.
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "core/buffer.h"
#include "edge/block_pool.h"
#include "tests/cpp/support/programs.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

class EdgeProgram : public testing::Test {
 protected:
  static constexpr int kSize = 64;

  void run(const Context& context = {}) {
    const edge::Program program = edge::Program::parse(writer_.finish());
    edge::check_constants(program, constants_);
    edge::interpret(program, constants_, arguments_, context);
  }

  void SetUp() override { arguments_.x = {x_.data(), edge::ElementType::kFloat32, sizes_}; }

  Packed weight_{random_weight("w4a8-g32", kSize, kSize)};
  ProgramWriter writer_ = two_layers(weight_.layout, edge::Rule::kScheme);
  std::array<std::span<const std::byte>, 1> constants_{weight_.bytes};
  std::array<std::int32_t, 3> sizes_{2, 3, kSize};
  std::vector<float> x_ = normal_values(6 * kSize, 0);
  OneInput arguments_;
};

TEST_F(EdgeProgram, GivesWhatItsLayersDo) {
  std::vector<float> hidden(x_.size());
  std::vector<float> y(x_.size());
  const auto rows = [](const std::vector<float>& values) {
    return MatrixView{values.data(), FloatType::kFloat32, 6, kSize, kSize};
  };
  linear({rows(x_), weight_.view(), nullptr, Activation::kRelu, hidden.data()}, {});
  linear({rows(hidden), weight_.view(), nullptr, Activation::kNone, y.data()}, {});
  run();
  EXPECT_EQ(arguments_.y, std::vector<std::vector<float>>{y});
}

TEST_F(EdgeProgram, RefusesEveryChangedBitAndEveryShortening) {
  std::vector<std::byte> bytes = writer_.finish();
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_TRUE(refuses([&] { edge::Program::parse(std::span(bytes).first(i)); }, {"program: "}));
    const auto bit = static_cast<std::byte>(1 << i % 8);
    bytes[i] ^= bit;
    EXPECT_TRUE(refuses([&] { edge::Program::parse(bytes); }, {"program: "}));
    bytes[i] ^= bit;
  }
}

TEST_F(EdgeProgram, RefusesTensorsThatDoNotSuitIt) {
  sizes_ = {2, 6, kSize / 2};
  EXPECT_TRUE(refuses([&] { run(); }, {"K = 64, got 32"}));
  sizes_ = {2, 3, kSize};
  arguments_.x.type = edge::ElementType::kFloat16;
  EXPECT_TRUE(refuses([&] { run(); }, {"x must be float32, got float16"}));
  constants_[0] = constants_[0].first(64);
  EXPECT_TRUE(refuses([&] { run(); }, {"weight", "bytes, got 64"}));
}

TEST_F(EdgeProgram, ThrowsIfItsArenaIsFull) {
  edge::BlockPool memory([](std::size_t) { return nullptr; });
  EXPECT_THROW(run({.memory = &memory}), std::bad_alloc);
}

TEST(BlockPool, UsesABlockAgainOnceItIsReturned) {
  std::pmr::monotonic_buffer_resource arena;
  int requests = 0;
  edge::BlockPool memory([&](std::size_t bytes) {
    ++requests;
    return arena.allocate(bytes, edge::BlockPool::kAlignment);
  });
  for (int round = 0; round < 3; ++round) {
    const Buffer<char> first(100, 'a', &memory);
    const Buffer<char> second(100, 'b', &memory);
    const Buffer<char> tiny(1, 'c', &memory);
    EXPECT_EQ((std::array{first[99], second[0], tiny[0]}), (std::array{'a', 'b', 'c'}));
  }
  EXPECT_EQ(requests, 3);
}

}  // namespace
}  // namespace needlefish
