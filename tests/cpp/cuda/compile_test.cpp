// Compiles kernels as a user's process would, and reads what ptxas has to say.
#include <elf.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "cuda/runtime/compiler.h"
#include "tests/cpp/cuda/kernel_samples.h"

namespace needlefish::cuda {
namespace {

constexpr int kShards = 4;  // So that ctest can use several cores.

using Instruction = std::array<std::uint32_t, 4>;  // Of sm_90.

std::vector<Instruction> code_of(const std::string& cubin) {
  Elf64_Ehdr file{};
  std::memcpy(&file, cubin.data(), sizeof file);
  std::vector<Elf64_Shdr> sections(file.e_shnum);
  std::memcpy(sections.data(), &cubin.at(file.e_shoff), sections.size() * sizeof(Elf64_Shdr));
  const auto is_code = [](const Elf64_Shdr& each) { return (each.sh_flags & SHF_EXECINSTR) != 0; };
  const Elf64_Shdr& text = sections.at(std::ranges::find_if(sections, is_code) - sections.begin());
  std::vector<Instruction> code(text.sh_size / sizeof(Instruction));
  std::memcpy(code.data(), &cubin.at(text.sh_offset), text.sh_size);
  return code;
}

// Whether any instruction, with all that follow it, passes the test.
template <class Test>
bool any_instruction(const std::string& cubin, Test test) {
  const std::vector<Instruction> code = code_of(cubin);
  for (auto rest = std::span(code); !rest.empty(); rest = rest.subspan(1)) {
    if (test(rest.front(), rest.subspan(1))) return true;
  }
  return false;
}

// The form of LDGSTS that stream_together() steers ptxas away from.
bool is_illegal_copy(const Instruction& words, std::span<const Instruction> /*after*/) {
  return (words[0] & 0xfff) == 0xdae && words[2] == 0x0b901c40;
}

bool is_sparse_wgmma(const Instruction& words, std::span<const Instruction> /*after*/) {
  return (words[0] & 0xf1fc) == 0x71f0 && (words[2] & 0x200) != 0;
}

// What hold_until_here() prevents: a write to the metadata's register before the wait.
bool loses_its_metadata(const Instruction& words, std::span<const Instruction> after) {
  if (!is_sparse_wgmma(words, after)) return false;
  for (const Instruction& next : after) {
    if ((next[0] & 0xfff) == 0x9c5 && (next[1] & 0x8000) != 0) return false;
    const bool is_uniform = (next[0] & 0x180) == 0x080;
    if (!is_uniform && (next[0] >> 16 & 0xff) == (words[1] >> 8 & 0xff)) return true;
  }
  return true;
}

void expect_clean(const KernelSource& source) {
  const auto [image, log] = compile(source);
  if (source.architecture == "sm_90a") {
    EXPECT_FALSE(any_instruction(image, is_illegal_copy)) << source.text;
    EXPECT_FALSE(any_instruction(image, loses_its_metadata)) << source.text;
    const auto says = [&](const char* text) { return source.text.find(text) != std::string::npos; };
    const bool is_sparse =
        says("is_sparse = true") || (says("x_is_pruned = true") && says("swaps = true"));
    EXPECT_EQ(any_instruction(image, is_sparse_wgmma),
              source.entry == "needlefish_wgmma" && is_sparse)
        << source.text;
  }
  EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos)
      << source.architecture << "\n"
      << source.text << log;
  // Serialised wgmmas and an ignored setmaxnreg are both reported so.
  EXPECT_EQ(log.find("Performance Loss"), std::string::npos) << source.architecture << "\n"
                                                             << source.text << log;
  EXPECT_EQ(log.find("warning"), std::string::npos) << source.architecture << "\n"
                                                    << source.text << log;
}

class Kernels : public testing::TestWithParam<int> {};

TEST_P(Kernels, CompileWithoutSpillsOrSerialisedWgmmas) {
  const std::vector<KernelSource> sources = sources_to_compile();
  for (std::size_t i = GetParam(); i < sources.size(); i += kShards) expect_clean(sources[i]);
}

INSTANTIATE_TEST_SUITE_P(Shard, Kernels, testing::Range(0, kShards));

}  // namespace
}  // namespace needlefish::cuda
