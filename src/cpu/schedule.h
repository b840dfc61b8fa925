// Blocking and threading, for every product and instruction set.
#pragma once

#include <span>

#include "core/gemm.h"
#include "cpu/instruction_sets.h"

namespace needlefish::cpu {

// Shares the work of all the calls among the threads, which meet no more often than for one. Each
// call has at least one row.
void run_together(std::span<const Gemm> calls, const InstructionSet& set, const Context& context);

}  // namespace needlefish::cpu
