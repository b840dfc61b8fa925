// Private operators that describe this machine's processor, for the command line.
#include <string>
#include <string_view>

#include "core/errors.h"
#include "cpu/backend.h"
#include "torch/arguments.h"

namespace needlefish::binding {
namespace {

std::string instruction_sets() {
  std::string names;
  for (const std::string_view name : cpu::instruction_sets()) {
    names += concatenate(names.empty() ? "" : ", ", name);
  }
  return names;
}

std::string instruction_set_in_use() { return std::string(cpu::instruction_set_in_use()); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_instruction_sets() -> str");
  library.def("_instruction_set_in_use() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_instruction_sets", TORCH_BOX(&instruction_sets));
  library.impl("_instruction_set_in_use", TORCH_BOX(&instruction_set_in_use));
}

}  // namespace needlefish::binding
