// What each family of devices provides.
#pragma once

#include <cstddef>
#include <span>

#include "core/expert_block.h"
#include "needlefish/experts.h"
#include "needlefish/linear.h"

namespace needlefish {

struct Backend {
  int layout_version;  // The one that it plans. It runs all earlier ones too.
  std::size_t (*packed_bytes)(const PackedLayout&);
  void (*pack)(const QuantizedView&, const PackedLayout&, std::span<std::byte>, const ParallelFor&);
  void (*unpack)(const PackedView&, const QuantizedBuffers&, const ParallelFor&);
  void (*linear)(const LinearCall&, const Context&);
  void (*quantize_activations)(const MatrixView&, const PackedView&, const ActivationBuffers&,
                               const Context&);
  void (*grouped_linear)(const GroupedCall&, const Context&);
  void (*expert_block)(const ExpertBlockCall&, const Context&);
};

const Backend& backend_of(DeviceFamily family);

}  // namespace needlefish
