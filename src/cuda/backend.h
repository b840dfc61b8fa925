// The GPU back end, as `api` and the binding's diagnostics see it. Needs no CUDA header.
// Arguments have passed the checks that all back ends share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/code_reader.h"
#include "core/embedding.h"
#include "core/expert_block.h"
#include "core/gemm.h"
#include "needlefish/capabilities.h"

namespace needlefish::cuda {

// Version 1 lacks the strips' traits, and runs as if no strip had any. Before version 3, no codes
// were squeezed. Versions whose bytes differ must differ in size too, by which the PyTorch binding
// tells them apart.
inline constexpr int kLayoutVersion = 3;

// Float weights are left to cuBLAS, on which there is nothing to gain.
inline constexpr Capabilities kCapabilities{.prefers_transposed_scales = true};

// Packing runs on the host and needs no GPU.
std::size_t packed_bytes(const PackedLayout& layout);
void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for);
void pack_as_read(const QuantizedView& weight, const CodeReader& read_codes,
                  const PackedLayout& layout, std::span<std::byte> packed,
                  const ParallelFor& parallel_for);
void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for);

// The share of the weight's strips that may fold without fast_accum. The bytes are on the host.
double folding_share(const PackedView& packed);

// `configuration`, unless empty, names one of configurations() to run in place of the chosen one.
void linear(const Gemm& call, const Context& context, std::string_view configuration = {});
void grouped_linear(const GroupedGemm& call, const Context& context,
                    std::string_view configuration = {});

void expert_block(const ExpertBlockCall& call, const Context& context);

// An index that is out of range gives a row of NaN.
void embedding(const EmbeddingCall& call, const Context& context);

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context);

// The names of all configurations that the chooser can return for such a call on this device. Each
// runs any M, N and K.
std::vector<std::string> configurations(const PackedLayout& layout, const GemmOptions& options,
                                        int device, bool is_grouped = false);

// The configuration that runs M rows in this context.
std::string chosen_configuration(const PackedLayout& layout, const GemmOptions& options,
                                 std::int64_t m, const Context& context);

// Compiles a configuration into the disk cache. Threads may call it side by side.
void precompile(const PackedLayout& layout, const GemmOptions& options, FloatType x_type,
                std::string_view configuration, int device);

}  // namespace needlefish::cuda
