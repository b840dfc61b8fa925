// What the choice of a kernel depends on. Tests change these to act as other devices.
#pragma once

#include <cstdint>
#include <optional>

namespace needlefish::vulkan {

// The size of a product of cooperative matrices, from float16 to float32.
struct Fragment {
  std::uint32_t rows = 0;
  std::uint32_t channels = 0;
  std::uint32_t inputs = 0;
};

enum class DeviceKind : std::uint8_t { kDiscrete, kIntegrated, kOther, kEmulator };

// The defaults are the least that Vulkan allows.
struct DeviceTraits {
  DeviceKind kind = DeviceKind::kOther;
  bool has_dot_product = false;
  std::optional<Fragment> fragment;
  std::uint32_t subgroup_size = 1;  // Only the kernel for cooperative matrices depends on it.
  std::uint32_t most_threads = 128;
  std::uint32_t most_shared_bytes = 16384;
  std::uint32_t cores = 16;              // The units that run workgroups. Only speed depends on it.
  std::int64_t most_workgroups = 65535;  // Along each axis.
  std::int64_t most_bound_bytes = std::int64_t{1} << 27;
  std::int64_t offset_alignment = 256;
};

}  // namespace needlefish::vulkan
