// The checks that all back ends share. Each error starts with the name of the `operation`.
#pragma once

#include <string_view>

#include "core/expert_block.h"
#include "needlefish/experts.h"
#include "needlefish/linear.h"
#include "needlefish/packed_weight.h"

namespace needlefish {

void check_family(std::string_view operation, const Scheme& scheme, DeviceFamily family);
void check_expert_count(std::string_view operation, std::int64_t count);
void check_layout(std::string_view operation, const PackedLayout& layout);

// The layout, and the size and alignment of the bytes.
void check_packed(std::string_view operation, const PackedView& packed);

// All that linear() checks. After it, a call with at least one row may go to its back end.
void check_linear(const LinearCall& call, const Context& context);

// Likewise for these. The values of offsets and indices are the back end's to check.
void check_grouped_linear(const GroupedCall& call, const Context& context);
void check_expert_block(const ExpertBlockCall& call, const Context& context);
void check_quantize_activations(const MatrixView& x, const PackedView& weight,
                                const ActivationBuffers& out, const Context& context);

// That the scheme has quantised activations at all.
void check_quantizes(std::string_view operation, const Scheme& scheme);

}  // namespace needlefish
