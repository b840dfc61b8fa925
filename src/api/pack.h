// Packing straight from a checkpoint's codes.
#pragma once

#include <cstddef>
#include <span>

#include "core/code_reader.h"
#include "needlefish/packed_weight.h"

namespace needlefish {

// Gives the bytes that `pack` would, for a dense weight whose codes come from `read_codes`.
void pack(const QuantizedView& without_codes, const CodeReader& read_codes,
          const PackedLayout& layout, std::span<std::byte> packed, const ParallelFor& parallel_for);

}  // namespace needlefish
