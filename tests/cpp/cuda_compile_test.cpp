// Compiles kernels as a user's process would, and reads what ptxas has to say.
//
// For each architecture, every tiling is compiled for the usual operands. The other formats share
// out the tilings: all of them on sm_80 and sm_90, and elsewhere the first few, which have every
// codec. NEEDLEFISH_COMPILE_DEPTH=n compiles each format n times, on every architecture.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <random>

#include "cuda/kernel_text.h"
#include "cuda/runtime/compiler.h"
#include "cuda/tilings.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;
using layout::Operands;

constexpr int kShards = 4;  // So that ctest can use several cores.

// The illegal form of LDGSTS that stream_together() steers ptxas away from, as sm_90 encodes it.
bool has_illegal_copy(const std::string& cubin) {
  for (std::size_t offset = 0; offset + 16 <= cubin.size(); offset += 16) {
    std::array<std::uint32_t, 4> words{};
    std::memcpy(words.data(), &cubin[offset], sizeof words);
    if ((words[0] & 0xfff) == 0xdae && words[2] == 0x0b901c40) return true;
  }
  return false;
}

void expect_clean(const KernelSource& source) {
  const auto [image, log] = compile(source);
  EXPECT_FALSE(source.architecture == "sm_90a" && has_illegal_copy(image)) << source.text;
  EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos)
      << source.architecture << "\n"
      << source.text << log;
  // Serialised wgmmas and an ignored setmaxnreg are both reported so.
  EXPECT_EQ(log.find("Performance Loss"), std::string::npos) << source.architecture << "\n"
                                                             << source.text << log;
  EXPECT_EQ(log.find("warning"), std::string::npos) << source.architecture << "\n"
                                                    << source.text << log;
}

std::vector<layout::RecordFormat> all_formats() {
  std::vector<layout::RecordFormat> formats{{Code::kFp4, Element::kFloat8E4M3, Element::kNone, 8},
                                            {Code::kFp4, Element::kFloat8E8M0, Element::kNone, 4},
                                            {Code::kFp4},
                                            {Code::kFp8}};
  for (const Code code : {Code::kInt4, Code::kInt8}) {
    formats.push_back({code});
    formats.push_back({code, Element::kNone, Element::kUInt8});
  }
  for (const int slots : {8, 4, 2, 1}) {
    for (const Element scale : {Element::kFloat32, Element::kFloat16, Element::kBFloat16}) {
      formats.push_back({Code::kFp8, scale, Element::kNone, slots});
      for (const Element zero_point : {scale, Element::kUInt8, Element::kNone}) {
        formats.push_back({Code::kInt4, scale, zero_point, slots});
        formats.push_back({Code::kInt8, scale, zero_point, slots});
      }
    }
  }
  return formats;
}

void add_other_formats(const Architecture& architecture, std::size_t count,
                       std::vector<KernelSource>& sources) {
  const std::vector<layout::RecordFormat> formats = all_formats();
  std::mt19937 random(architecture.capability);
  for (std::size_t turn = 0; turn < count; ++turn) {
    const Operands operands{.x = random() % 2 == 0 ? Element::kFloat16 : Element::kBFloat16,
                            .format = formats[turn % formats.size()],
                            .activation = static_cast<layout::Activation>(random() % 4),
                            .y_alignment = std::array{16, 16, 4, 2}.at(random() % 4)};
    const auto tilings = tilings_for(operands.format, architecture);
    const layout::Tiling& tiling = tilings.at((turn + turn / formats.size()) % tilings.size());
    sources.push_back(linear_source(operands, tiling, architecture));
  }
}

std::vector<KernelSource> sources_to_compile() {
  const char* const depth = std::getenv("NEEDLEFISH_COMPILE_DEPTH");
  const Operands usual{.format = {.scale = Element::kBFloat16}};
  std::vector<KernelSource> sources;
  for (const std::string_view name : {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"}) {
    const Architecture architecture = architecture_named(name);
    sources.push_back(prepare_source(architecture));
    sources.push_back(add_parts_source(usual, architecture));
    for (const auto& tiling : tilings_for(usual.format, architecture)) {
      sources.push_back(linear_source(usual, tiling, architecture));
    }
    std::size_t count = name == "sm_80" || name == "sm_90" ? all_formats().size() : 8;
    if (depth != nullptr) count = std::stoul(depth) * all_formats().size();
    add_other_formats(architecture, count, sources);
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
