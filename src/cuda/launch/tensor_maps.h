// Tensor maps describe a product's tensors to TMA, Hopper's tensor memory accelerator.
#pragma once

#include <cstdint>

#include "layout/arguments.h"

namespace needlefish::cuda {

// Only the maps that the kernel uses are set. x has `x_columns` as the main loop reads it.
layout::ForeignMaps encode_maps(const layout::LinearArguments& arguments, std::int64_t x_columns,
                                const layout::Operands& operands, const layout::Tiling& tiling);

}  // namespace needlefish::cuda
