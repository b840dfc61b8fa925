// What each family of devices provides. Shared code asks a back end for its capabilities, and never
// which one it is.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/code_reader.h"
#include "core/embedding.h"
#include "core/expert_block.h"
#include "core/gemm.h"
#include "needlefish/capabilities.h"

namespace needlefish {

struct Backend {
  Capabilities capabilities;
  int layout_version;  // The version that it plans. It runs all earlier ones too.
  // Refuses a weight that it cannot pack. Null if it packs all that its capabilities allow.
  void (*check_supported)(std::string_view operation, const WeightInfo&);
  std::size_t (*packed_bytes)(const PackedLayout&);
  void (*pack)(const QuantizedView&, const PackedLayout&, std::span<std::byte>, const ParallelFor&);
  // Null if the back end packs only a weight whose codes are all at hand.
  void (*pack_as_read)(const QuantizedView&, const CodeReader&, const PackedLayout&,
                       std::span<std::byte>, const ParallelFor&);
  void (*unpack)(const PackedView&, const QuantizedBuffers&, const ParallelFor&);
  void (*embedding)(const EmbeddingCall&, const Context&);
  void (*linear)(const Gemm&, const Context&, std::string_view configuration);
  void (*quantize_activations)(const MatrixView&, const PackedView&, const ActivationBuffers&,
                               const Context&);
  void (*grouped_linear)(const GroupedGemm&, const Context&, std::string_view configuration);
  void (*expert_block)(const ExpertBlockCall&, const Context&);
};

// Throws if this build has none for the family.
const Backend& backend_of(DeviceFamily family);

}  // namespace needlefish
