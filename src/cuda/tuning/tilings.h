// The tilings that the chooser picks from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/architecture.h"
#include "layout/kernel_config.h"

namespace needlefish::cuda {

// The driver takes this much shared memory for each block, beside what the block asks for.
inline constexpr int kReservedBytesPerBlock = 1024;

// Those that the architecture can run with these operands, by rising count of tokens.
std::vector<layout::Tiling> tilings_for(const layout::Operands& operands,
                                        const Architecture& architecture);

// `tiling` cut down to the shared memory that there is, or nothing if it cannot run.
std::optional<layout::Tiling> fit(layout::Tiling tiling, const layout::Operands& operands,
                                  const Architecture& architecture);

// Blocks may start while the previous kernel still holds some SMs. Another SM could then take a
// block too many, so those that last for the whole call ask for enough to rule that out.
int shared_bytes_at_launch(const layout::Tiling& tiling, const layout::Operands& operands,
                           const Architecture& architecture);

// As in "wgmma-t16-n128-s2-c4-b1": tokens, channels, slices, cluster, and blocks to an SM.
// "-multicast", "-swap", "-share" or "-fold" may follow.
std::string name_of(const layout::Tiling& tiling);

}  // namespace needlefish::cuda
