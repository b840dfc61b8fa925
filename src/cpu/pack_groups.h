// One channel's scales and zero points, to and from its panel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/packed_layout.h"

namespace needlefish::cpu {

// The panel starts as zeros.
void write_groups(const QuantizedView& weight, const Sections& sections, std::int64_t channel,
                  std::span<std::byte> packed);

// Fills one row of `weight`.
void read_groups(const PackedView& packed, const Sections& sections, std::int64_t channel,
                 const QuantizedBuffers& weight, std::int64_t row);

}  // namespace needlefish::cpu
