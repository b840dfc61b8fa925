// Codes that are decoded as they are needed, so that a weight is never held at a byte a code.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace needlefish {

// Fills `codes` with whole rows, from `first_row` on. Every code must be valid. Threads call it
// side by side.
using CodeReader = std::function<void(std::int64_t first_row, std::span<std::uint8_t> codes)>;

}  // namespace needlefish
