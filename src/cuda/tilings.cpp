#include "cuda/tilings.h"

#include <array>

#include "core/errors.h"

namespace needlefish::cuda {
namespace {

using layout::MainLoop;
using layout::Tiling;

constexpr int kSharedBytesPerSm = 228 * 1024;
constexpr int kReservedBytesPerBlock = 1024;

constexpr std::array kTilings{
    Tiling{MainLoop::kSmallM, 2, 2, 8, 1, 2, 2},
    Tiling{MainLoop::kWgmma, 16, 2, 2, 2, 1, 6},
    Tiling{MainLoop::kWgmma, 128, 4, 1, 1, 1, 3, 128},
};

}  // namespace

std::optional<Tiling> fit(Tiling tiling, layout::RecordFormat format) {
  const int budget = kSharedBytesPerSm / tiling.blocks_per_sm - kReservedBytesPerBlock;
  while (tiling.stages >= 2 && plan_shared(tiling, format).bytes > budget) --tiling.stages;
  if (tiling.stages < 2) return std::nullopt;
  return tiling;
}

std::vector<Tiling> tilings_for(layout::RecordFormat format) {
  std::vector<Tiling> tilings;
  for (const Tiling& tiling : kTilings) {
    if (const auto fitted = fit(tiling, format)) tilings.push_back(*fitted);
  }
  return tilings;
}

std::string name_of(const Tiling& tiling) {
  return concatenate(tiling.loop == MainLoop::kWgmma ? "wgmma" : "small", "-t", tiling.tokens, "-n",
                     most_bands(tiling) * band_slabs(tiling) * layout::kSlabChannels, "-s", tiling.slices,
                     "-c", tiling.cluster, "-b", tiling.blocks_per_sm);
}

}  // namespace needlefish::cuda
