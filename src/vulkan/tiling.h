// Chooses a product's kernel and the shape of its work. It needs no device.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "needlefish/packed_weight.h"
#include "vulkan/device_traits.h"

namespace needlefish::vulkan {

// Each is the shader of that name.
enum class Kernel : std::uint8_t { kFewRows, kTiled, kMatrix };

// It is written as in "tiled:64x64:8x4:s1:r1:d1:p1", with the fields in order. Every size but
// `parts` is a power of two.
struct Tiling {
  Kernel kernel;
  std::uint32_t rows;  // This and the next are a workgroup's tile of y.
  std::uint32_t channels;
  std::uint32_t worker_rows;  // This and the next are a thread's share, or in kMatrix a subgroup's.
  std::uint32_t worker_channels;
  std::uint32_t slices = 1;      // Of K within the workgroup. Only kFewRows has more than one.
  std::uint32_t stage_runs = 1;  // The runs that are fetched together.
  std::uint32_t depth = 1;       // The stages fetched ahead. Only kMatrix has more than one.
  std::uint32_t parts = 1;       // Of K among workgroups.

  static Tiling parse(std::string_view text);
};

std::string to_string(const Tiling& tiling);

struct Product {
  PackedLayout layout;
  FloatType type;  // Of x, unless the scheme quantises it.
  std::int64_t rows;
};

std::uint32_t count_threads(const Tiling& tiling, const DeviceTraits& device);

// Whether the tiling is well formed, suits the product and is within the device's limits.
bool can_run(const Tiling& tiling, const Product& product, const DeviceTraits& device);

Tiling choose_tiling(const Product& product, const DeviceTraits& device);

}  // namespace needlefish::vulkan
