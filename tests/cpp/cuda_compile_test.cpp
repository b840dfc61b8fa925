// Compiles kernels as a user's process would, and reads what ptxas has to say.
//
// Every tiling is compiled for the usual operands, and for one more of all the others, which take
// turns. With NEEDLEFISH_COMPILE_ALL set, every tiling meets every format.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "cuda/kernel_text.h"
#include "cuda/runtime/compiler.h"
#include "cuda/tilings.h"

namespace needlefish::cuda {
namespace {

using layout::Element;
using layout::Operands;

constexpr int kShards = 4;  // So that ctest can use several cores.

void expect_clean(const KernelSource& source) {
  const std::string log = compile(source).log;
  EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos)
      << source.text << log;
  // Serialised wgmmas and an ignored setmaxnreg are both reported so.
  EXPECT_EQ(log.find("Performance Loss"), std::string::npos) << source.text << log;
  EXPECT_EQ(log.find("warning"), std::string::npos) << source.text << log;
}

std::vector<Operands> all_formats() {
  std::vector<Operands> all;
  for (const int slots : {8, 4, 2, 1}) {
    for (const Element scale :
         {Element::kFloat32, Element::kFloat16, Element::kBFloat16, Element::kNone}) {
      if (scale == Element::kNone && slots > 1) continue;
      for (const bool zero_points : {true, false}) {
        for (const Element x : {Element::kBFloat16, Element::kFloat16}) {
          all.push_back({x, {scale, slots, zero_points}});
        }
      }
    }
  }
  return all;
}

std::vector<KernelSource> sources_to_compile() {
  const Operands usual{.format = {.scale = Element::kBFloat16}};
  std::vector<KernelSource> sources{prepare_source()};
  for (const auto& tiling : tilings_for(usual.format)) {
    sources.push_back(linear_source(usual, tiling));
  }
  const std::vector<Operands> formats = all_formats();
  const std::size_t stride = std::getenv("NEEDLEFISH_COMPILE_ALL") != nullptr ? 1 : formats.size();
  for (std::size_t format = 0; format < formats.size(); ++format) {
    Operands operands = formats[format];
    const auto tilings = tilings_for(operands.format);
    for (std::size_t i = format % stride; i < tilings.size(); i += stride) {
      operands.activation = static_cast<layout::Activation>(sources.size() % 4);
      operands.y_alignment = std::array{16, 4, 2}.at(sources.size() % 3);
      sources.push_back(linear_source(operands, tilings[i]));
    }
  }
  return sources;
}

class Kernels : public testing::TestWithParam<int> {};

TEST_P(Kernels, CompileWithoutSpillsOrSerialisedWgmmas) {
  const std::vector<KernelSource> sources = sources_to_compile();
  for (std::size_t i = GetParam(); i < sources.size(); i += kShards) expect_clean(sources[i]);
}

INSTANTIATE_TEST_SUITE_P(Shard, Kernels, testing::Range(0, kShards));

}  // namespace
}  // namespace needlefish::cuda
