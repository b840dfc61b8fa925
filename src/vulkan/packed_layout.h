// Version 1 of the Vulkan layout. It is stored in .pte files, so it must stay readable.
//
// A weight is cut into panels of 16 channels. Each is contiguous and aligned, so a weight that is
// too large for one binding can be bound a few panels at a time. A panel holds, in turn:
//
//   codes         [runs, vectors of a run, 16 channels] of 16 bytes
//   scales        [slots, 16 channels] of the scales' type, unless the weights are floats
//   zero points   [slots, 16 channels] of a byte, with -zp
//   units         [16 channels] of float32; see unit_of in shaders/weights.glsl
//   x's grid      the float32 scale and the int32 zero point of -as, in the first panel
//
// A run is 32 positions along K. Each group takes a whole number of slots, and so may end with
// positions that hold no column. A weight with one group has one slot. All padding is zero.
#pragma once

#include <cstdint>

#include "needlefish/packed_weight.h"

namespace needlefish::vulkan {

// No device needs a storage buffer's offset to be aligned to more.
inline constexpr std::int64_t kBindingAlignment = 256;

struct PanelLayout {
  explicit PanelLayout(const PackedLayout& layout);

  // Where the code at a position of a panel's channel starts, in bits from the start of the panel.
  [[nodiscard]] std::int64_t bit_of(std::int64_t channel, std::int64_t position) const;

  int bits;   // Of a code.
  int lanes;  // Neighbouring codes go to different lanes of a word, which one mask then extracts.
  std::int64_t group_columns;
  std::int64_t group_positions;
  std::int64_t runs;
  std::int64_t slots;
  int slot_shift;  // A position, shifted right by this, is the number of its slot.
  std::int64_t panels;

  // These are in bytes.
  std::int64_t scales_at;
  std::int64_t zero_points_at;
  std::int64_t units_at;
  std::int64_t input_grid_at;
  std::int64_t panel_bytes;
};

}  // namespace needlefish::vulkan
