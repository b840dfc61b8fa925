// The CPU back end, as `api` and the binding's diagnostics see it.
// Arguments have passed the checks that all back ends share.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "needlefish/linear.h"

namespace needlefish::cpu {

inline constexpr int kLayoutVersion = 1;

std::size_t packed_bytes(const PackedLayout& layout);
void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for);
void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for);

void linear(const LinearCall& call, const Context& context);

// Those of "avx512", "avx2" and "portable" that this processor runs, fastest first.
std::vector<std::string_view> instruction_sets();

// The one that NEEDLEFISH_CPU_ISA names, or else the fastest. Throws if it names none of them.
std::string_view instruction_set_in_use();

}  // namespace needlefish::cpu
