// The Vulkan back end, as `api` sees it. Packing needs nothing of Vulkan, so every build has it.
// Arguments have passed the checks that all back ends share.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "needlefish/capabilities.h"
#include "needlefish/packed_weight.h"

namespace needlefish::vulkan {

inline constexpr int kLayoutVersion = 1;

inline constexpr Capabilities kCapabilities{.float32_x = true, .float_weights = true};

// Refuses a weight that the shaders cannot decode.
void check_supported(std::string_view operation, const WeightInfo& info);

std::size_t packed_bytes(const PackedLayout& layout);
void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for);
void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for);

}  // namespace needlefish::vulkan
