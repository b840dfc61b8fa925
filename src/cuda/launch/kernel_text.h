// The few lines that instantiate a kernel. Only numbers and fixed names go into them.
#pragma once

#include "cuda/runtime/architecture.h"
#include "cuda/runtime/kernel_source.h"
#include "layout/arguments.h"

namespace needlefish::cuda {

KernelSource linear_source(const layout::Operands& operands, const layout::Tiling& tiling,
                           const Architecture& architecture);
KernelSource add_parts_source(const layout::Operands& operands, layout::Scaling scaling,
                              const Architecture& architecture);
KernelSource quantize_source(const layout::Quantizer& quantizer, const Architecture& architecture);
KernelSource prepare_source(const Architecture& architecture);
KernelSource normalize_source(layout::Element x, bool is_regular, const Architecture& architecture);
KernelSource expand_source(const layout::RecordFormat& format, layout::Element type,
                           const Architecture& architecture);

KernelSource embedding_source(layout::RecordFormat format, layout::Element y,
                              const Architecture& architecture);

KernelSource route_source(const Architecture& architecture);
KernelSource gather_source(bool is_regular, const Architecture& architecture);
KernelSource combine_source(const layout::Operands& last_layer, const Architecture& architecture);

}  // namespace needlefish::cuda
