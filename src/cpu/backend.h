// The CPU back end, as `api` and the binding's diagnostics see it.
// Arguments have passed the checks that all back ends share.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "core/code_reader.h"
#include "core/embedding.h"
#include "core/expert_block.h"
#include "core/gemm.h"
#include "needlefish/capabilities.h"

namespace needlefish::cpu {

// Version 1 holds every code of 2 or 3 bits in a nibble, and is otherwise the same.
inline constexpr int kLayoutVersion = 2;

inline constexpr Capabilities kCapabilities{
    .float32_x = true, .float_weights = true, .int8_y = true, .uses_host_memory = true};

std::size_t packed_bytes(const PackedLayout& layout);
void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for);
void pack_as_read(const QuantizedView& without_codes, const CodeReader& read_codes,
                  const PackedLayout& layout, std::span<std::byte> packed,
                  const ParallelFor& parallel_for);
void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for);

// `instruction_set`, unless empty, names one of instruction_sets() to run in place of the usual
// one.
void linear(const Gemm& call, const Context& context, std::string_view instruction_set = {});
void grouped_linear(const GroupedGemm& call, const Context& context,
                    std::string_view instruction_set = {});

void expert_block(const ExpertBlockCall& call, const Context& context);

// Refuses an index that is out of range.
void embedding(const EmbeddingCall& call, const Context& context);

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context);

// The instruction sets that this processor runs, fastest first. The last is "portable".
std::vector<std::string_view> instruction_sets();

// The set that NEEDLEFISH_CPU_ISA named at the first call, or else the fastest. Throws if the
// variable names none of them.
std::string_view instruction_set_in_use();

}  // namespace needlefish::cpu
