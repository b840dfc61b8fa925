// The checks that all back ends share. Each error starts with the name of the `operation`.
#pragma once

#include <string_view>

#include "core/embedding.h"
#include "core/expert_block.h"
#include "core/gemm.h"
#include "needlefish/packed_weight.h"

namespace needlefish {

void check_family(std::string_view operation, const Scheme& scheme, DeviceFamily family);
void check_supported(std::string_view operation, const WeightInfo& info, DeviceFamily family);
void check_expert_count(std::string_view operation, std::int64_t count);
void check_layout(std::string_view operation, const PackedLayout& layout);

// Checks the layout, and the size and alignment of the bytes.
void check_packed(std::string_view operation, const PackedView& packed);

// Checks the weight, and the shape and type of x.
void check_operands(std::string_view operation, const MatrixView& x, const PackedView& weight,
                    const Context& context);

// A call that has passed its check may go to its back end, which must still check the values of
// any offsets and indices.
void check_linear(const Gemm& call, const Context& context);
void check_grouped_linear(const GroupedGemm& call, const Context& context);
void check_expert_block(const ExpertBlockCall& call, const Context& context);
void check_embedding(const EmbeddingCall& call, const Context& context);
void check_quantize_activations(const MatrixView& x, const PackedView& weight,
                                const ActivationBuffers& out, const Context& context);

// Checks that every back end can look up the rows of such a weight.
void check_embedding(std::string_view operation, const PackedLayout& layout);

// Checks that the scheme has quantised activations.
void check_quantizes(std::string_view operation, const Scheme& scheme);

}  // namespace needlefish
