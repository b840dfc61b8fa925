// The tilings that the chooser picks from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layout/kernel_config.h"

namespace needlefish::cuda {

// Those that fit Hopper's registers and shared memory with records of this format.
std::vector<layout::Tiling> tilings_for(layout::RecordFormat format);

// `tiling` with as many of its stages as fit, or nothing if it cannot run this format well.
std::optional<layout::Tiling> fit(layout::Tiling tiling, layout::RecordFormat format);

// As in "wgmma-t16-n128-s2-c4-b1": tokens, channels, slices, cluster, and blocks to an SM.
std::string name_of(const layout::Tiling& tiling);

}  // namespace needlefish::cuda
