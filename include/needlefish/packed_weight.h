// A weight laid out for one family of devices.
#pragma once

#include <cstddef>
#include <cstdint>

#include "needlefish/context.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

// Everything about a packed weight but its bytes.
struct PackedLayout {
  DeviceFamily family = DeviceFamily::kCpu;
  int version = 0;  // Of the family's private layout.
  WeightInfo info;
  // Packing cuts K into slots of equal size, each within one group.
  std::int32_t slot_size = 0;
  std::int64_t slots = 0;
  bool gathers = false;  // Whether columns were reordered or spaced out to fill the slots.

  friend bool operator==(const PackedLayout&, const PackedLayout&) = default;
};

struct PackedView {
  PackedLayout layout;
  std::span<const std::byte> bytes;  // On the device that runs it, aligned to 16 bytes.
};

}  // namespace needlefish
