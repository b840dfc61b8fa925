// The GPU that kernels are compiled and chosen for.
#pragma once

#include <string>
#include <string_view>

namespace needlefish::cuda {

struct Architecture {
  int capability = 90;  // 86 is sm_86.
  int shared_bytes_per_sm = 228 * 1024;
  bool is_emulated = false;  // Its PTX runs on a later GPU, which the driver compiles it for.

  // The kernels use wgmma, TMA and clusters only on Hopper.
  [[nodiscard]] constexpr bool is_hopper() const { return capability == 90; }
  [[nodiscard]] constexpr bool overlaps_launches() const { return capability >= 90; }

  friend bool operator==(const Architecture&, const Architecture&) = default;
};

// `name` is "sm_80", "sm_86", "sm_89", "sm_90", "sm_100" or "sm_120". An error names `setting`.
Architecture architecture_named(std::string_view name, std::string_view setting = "architecture");

// The device's own architecture, or the one that NEEDLEFISH_CUDA_ARCH named at the first call.
// Throws std::runtime_error if the device is too old for it.
Architecture architecture_of(int device);

// The architecture's name for NVRTC.
std::string compiler_target(const Architecture& architecture);

}  // namespace needlefish::cuda
