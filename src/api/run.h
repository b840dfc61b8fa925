// Checks a call, and runs it on the back end of the context's device.
#pragma once

#include <string_view>

#include "core/embedding.h"
#include "core/expert_block.h"
#include "core/gemm.h"

namespace needlefish {

// A `configuration` names a kernel to run in place of the back end's own choice, for tests. It is a
// tiling on a GPU, and an instruction set on a CPU.
void run(const Gemm& call, const Context& context, std::string_view configuration = {});
void run(const GroupedGemm& call, const Context& context, std::string_view configuration = {});

void run(const ExpertBlockCall& call, const Context& context);
void run(const EmbeddingCall& call, const Context& context);

}  // namespace needlefish
