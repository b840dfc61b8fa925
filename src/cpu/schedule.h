// Blocking and threading, for every product and instruction set.
//
// With one row, reading the weights takes all the time, so the kernels take several panels at once.
// One Zen 3 core reads 13 GB/s from one stream and 20 from four, and one Sapphire Rapids core reads
// 8 from one and 14 from eight.
#pragma once

#include <span>

#include "core/gemm.h"
#include "cpu/instruction_sets.h"

namespace needlefish::cpu {

// Shares the work of all the calls among the threads, which meet no more often than for one. Each
// call has at least one row.
void run_together(std::span<const Gemm> calls, const InstructionSet& set, const Context& context);

}  // namespace needlefish::cpu
