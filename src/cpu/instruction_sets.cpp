#include "cpu/instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <cstdlib>
#include <string>
#include <vector>

#include "core/errors.h"
#include "cpu/backend.h"
#include "cpu/row_kernels.h"

namespace needlefish::cpu {
namespace {

#ifdef __x86_64__

// Older compilers cannot ask for it by name.
bool has_avx_vnni() {
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 &&
         (features & bit_AVXVNNI) != 0;
}

// Linux lets a process use AMX only after it has asked. Other systems are not tried.
bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kBfloat16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBfloat16TilesAndInt8) == kBfloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void add_extensions(std::vector<InstructionSet>& sets) {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (may_use_amx()) {
        sets.push_back({"amx", &kAvx512Floats, &kAvx512VnniIntegers, nullptr, &kAmxMatrices});
      }
      sets.push_back({"avx512-vnni", &kAvx512Floats, &kAvx512VnniIntegers});
      if (__builtin_cpu_supports("avx512bf16")) {
        // Only on AMD's processors is it known to outrun two multiply-adds.
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                    {"avx512-bf16", &kAvx512Floats, &kAvx512VnniIntegers, &kAvx512Bfloat16});
      }
    }
    sets.push_back({"avx512", &kAvx512Floats, &kAvx512Integers});
  }
  // F16C came before both of these, and older compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) sets.push_back({"avx-vnni", &kAvx2Floats, &kAvxVnniIntegers});
    sets.push_back({"avx2", &kAvx2Floats, &kAvx2Integers});
  }
}

#elif defined(__aarch64__)

#ifdef __APPLE__
bool has_feature(const char* name) {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
bool has_dotprod() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_i8mm() { return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }
#endif

// The portable float kernels already compile to NEON.
void add_extensions(std::vector<InstructionSet>& sets) {
  if (!has_dotprod()) return;
  if (has_i8mm()) sets.push_back({"neon-i8mm", &kPortableFloats, &kI8mmIntegers});
  sets.push_back({"neon-dotprod", &kPortableFloats, &kDotprodIntegers});
}

#else

void add_extensions(std::vector<InstructionSet>& /*sets*/) {}

#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
  add_extensions(sets);
  sets.push_back({"portable", &kPortableFloats, &kPortableIntegers});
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

const RowKernels& row_kernels() { return *in_use().floats->rows; }

const InstructionSet& find_instruction_set(std::string_view name) {
  return name.empty() ? in_use() : find("linear", name);
}

}  // namespace needlefish::cpu
