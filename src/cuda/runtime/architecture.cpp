#include "cuda/runtime/architecture.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <stdexcept>

#include "core/errors.h"
#include "cuda/runtime/device.h"

namespace needlefish::cuda {
namespace {

constexpr int kOldestCapability = 80;

constexpr std::array kNamed{
    Architecture{80, 164 * 1024}, Architecture{86, 100 * 1024},  Architecture{89, 100 * 1024},
    Architecture{90, 228 * 1024}, Architecture{100, 228 * 1024}, Architecture{120, 100 * 1024},
};

std::optional<Architecture> requested_architecture() {
  const char* const name = std::getenv("NEEDLEFISH_CUDA_ARCH");
  if (name == nullptr || *name == '\0') return std::nullopt;
  return architecture_named(name, "NEEDLEFISH_CUDA_ARCH");
}

}  // namespace

Architecture architecture_named(std::string_view name, std::string_view setting) {
  for (const Architecture& architecture : kNamed) {
    if (name == concatenate("sm_", architecture.capability)) return architecture;
  }
  refuse(setting, ": must be sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120, got ", Quoted{name});
}

Architecture architecture_of(int device) {
  static const std::optional<Architecture> requested = requested_architecture();
  const DeviceInfo& gpu = device_info(device);
  const Architecture own{gpu.major * 10 + gpu.minor, gpu.shared_bytes_per_multiprocessor};
  if (own.capability < kOldestCapability) {
    throw std::runtime_error(
        concatenate("linear: the GPU kernels need Ampere (compute capability 8.0) or later, got ",
                    gpu.name, " (", gpu.major, ".", gpu.minor, "); the CPU runs every scheme"));
  }
  if (!requested || requested->capability == own.capability) return own;
  // Hopper's own instructions run on no later GPU.
  if (requested->is_hopper() || requested->capability > own.capability ||
      requested->shared_bytes_per_sm > own.shared_bytes_per_sm) {
    throw std::runtime_error(concatenate("NEEDLEFISH_CUDA_ARCH: ", gpu.name, " (sm_",
                                         own.capability, ") cannot act as sm_",
                                         requested->capability));
  }
  return {requested->capability, requested->shared_bytes_per_sm, /*is_emulated=*/true};
}

std::string compiler_target(const Architecture& architecture) {
  // NVRTC may be older than the GPU, so the target is the nearest named architecture below it.
  // Its machine code runs within its own generation, and its PTX on every later one.
  const int target = std::prev(std::ranges::upper_bound(kNamed, architecture.capability, {},
                                                        &Architecture::capability))
                         ->capability;
  const bool needs_ptx = architecture.is_emulated || target / 10 != architecture.capability / 10;
  return concatenate(needs_ptx ? "compute_" : "sm_", target, architecture.is_hopper() ? "a" : "");
}

}  // namespace needlefish::cuda
