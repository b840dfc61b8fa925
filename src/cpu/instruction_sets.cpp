#include "cpu/instruction_sets.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "core/errors.h"
#include "cpu/backend.h"

namespace needlefish::cpu {
namespace {

struct InstructionSet {
  std::string_view name;
  const MicroKernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", &kAvx512Kernels});
  // F16C came before both of these, and older compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", &kAvx2Kernels});
  }
#endif
  sets.push_back({"portable", &kPortableKernels});
  return sets;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& find(std::string_view named_by, std::string_view name) {
  std::string names;
  for (const InstructionSet& set : available()) {
    if (set.name == name) return set;
    names += concatenate(names.empty() ? "" : ", ", set.name);
  }
  refuse(named_by, ": the instruction set must be one that this processor has (", names, "), got ",
         Quoted{name});
}

const InstructionSet& choose() {
  constexpr const char* kVariable = "NEEDLEFISH_CPU_ISA";
  const char* const forced = std::getenv(kVariable);
  return forced == nullptr || *forced == '\0' ? available().front() : find(kVariable, forced);
}

const InstructionSet& in_use() {
  static const InstructionSet& set = choose();
  return set;
}

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const InstructionSet& set : available()) names.push_back(set.name);
  return names;
}

std::string_view instruction_set_in_use() { return in_use().name; }

const MicroKernels& micro_kernels(std::string_view instruction_set) {
  return *(instruction_set.empty() ? in_use() : find("linear", instruction_set)).kernels;
}

}  // namespace needlefish::cpu
