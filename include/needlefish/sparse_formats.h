// The two compressed forms in which checkpoint files have held 2:4 weights. Nothing writes them.
#pragma once

#include <cstddef>
#include <span>

#include "needlefish/context.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

// The tensors of a "marlin-24" layer, at any alignment.
struct Marlin24View {
  std::span<const std::byte> codes;   // weight_packed: int32 [K / 32, N * bits / 2]
  std::span<const std::byte> meta;    // int16 [K / 32, 2 N]
  std::span<const std::byte> scales;  // scale_packed: [G, N] of info.scale_type
};

// Refuses all but symmetric 4- or 8-bit integers by channel or group, N in 64s and K in 32s.
// `out` is sized for `info`. The result is validated.
void decode_marlin_24(const WeightInfo& info, const Marlin24View& stored,
                      const QuantizedBuffers& out, const ParallelFor& parallel_for = {});

// "sparse-24-bitmask". `kept` is [N, K / 2], and `out` is [N, K] of the same elements, with bytes
// of zero for the rest. Bit k % 8 of byte k / 8 in a row of `bitmask` is set for two of every quad.
void expand_bitmask(std::int64_t n, std::int64_t k, std::span<const std::byte> kept,
                    std::span<const std::byte> bitmask, std::span<std::byte> out,
                    const ParallelFor& parallel_for = {});

}  // namespace needlefish
