// A weight laid out for one family of devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "needlefish/context.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

// Everything about a packed weight but its bytes.
struct PackedLayout {
  DeviceFamily family = DeviceFamily::kCpu;
  int version = 0;  // Of the family's private layout.
  WeightInfo info;

  // The next three are private, and may change or go in any release: copy them, but do not read or
  // set them. Packing cuts K into slots of equal size, each within one group.
  std::int32_t slot_size = 0;
  std::int64_t slots = 0;
  bool gathers = false;  // Whether columns were reordered or spaced out to fill the slots.

  // The inverse of to_string. Refuses a layout that this version of the library would not plan.
  static PackedLayout parse(std::string_view text);

  friend bool operator==(const PackedLayout&, const PackedLayout&) = default;
};

// One short line of ASCII, to store beside the bytes. Its spelling is private.
std::string to_string(const PackedLayout& layout);

// A CPU reads the bytes fastest if they are aligned to 64.
struct PackedView {
  PackedLayout layout;
  std::span<const std::byte> bytes;  // On the device that runs it, aligned to 16 bytes.
};

// Packing and unpacking work on host memory, aligned to 16 bytes, for every family. They need no
// GPU, and lose nothing.

// `group_index` is the weight's: empty unless info.has_group_index.
PackedLayout plan_layout(const WeightInfo& info, std::span<const std::int32_t> group_index,
                         DeviceFamily family);

std::size_t packed_bytes(const PackedLayout& layout);

// `layout` is the one planned for `weight`, or for experts among which it is. Writes every byte of
// `packed`.
void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for = {});

// `weight` is sized for packed.layout.info.
void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for = {});

}  // namespace needlefish
