#include "cuda/tilings.h"

#include <array>

#include "core/errors.h"

namespace needlefish::cuda {
namespace {

using layout::MainLoop;
using layout::Tiling;

constexpr int kSharedBytesPerSm = 228 * 1024;
constexpr int kReservedBytesPerBlock = 1024;

// A shape of block, and the range of kTokenCounts that it is used with.
struct Family {
  MainLoop loop;
  int fewest_tokens;
  int most_tokens;
  int width;
  int slices;
  int cluster;
  int blocks_per_sm;
  int stages;
};

constexpr std::array kTokenCounts{4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192};

// Stages keep about 64 KiB of weights in flight on an SM. Less starves it; with more, SMs draw
// unevenly and the last one ends later.
// clang-format off
constexpr std::array kFamilies{
    //                         tokens   width slices cluster blocks stages
    Family{MainLoop::kSmallM,   4,   4,   1,    8,     1,      4,     2},
    Family{MainLoop::kSmallM,   4,   4,   1,   16,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,   8,   2,    8,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,   8,   2,    4,     4,      4,     2},
    Family{MainLoop::kSmallM,   8,   8,   4,    4,     1,      2,     3},
    // All of K in each warpgroup.
    Family{MainLoop::kWgmma,   16, 128,   4,    1,     1,      1,     5},
    Family{MainLoop::kWgmma,   16,  32,   2,    1,     1,      2,     4},
    Family{MainLoop::kWgmma,   80, 128,   2,    1,     1,      1,     6},
    Family{MainLoop::kWgmma,  160, 192,   3,    1,     1,      1,     4},
    // K split within a block.
    Family{MainLoop::kWgmma,   16,  32,   1,    4,     1,      1,     4},
    Family{MainLoop::kWgmma,   16,  32,   1,    2,     1,      2,     5},
    Family{MainLoop::kWgmma,   48, 128,   1,    2,     1,      1,     5},
    // K split across a cluster.
    Family{MainLoop::kWgmma,   16,  32,   1,    4,     2,      1,     4},
    Family{MainLoop::kWgmma,   16,  32,   1,    2,     2,      2,     5},
    Family{MainLoop::kWgmma,   48, 128,   1,    2,     2,      1,     5},
    Family{MainLoop::kWgmma,   16,  64,   2,    2,     2,      1,     4},
    Family{MainLoop::kWgmma,   16, 128,   3,    1,     2,      1,     7},
    Family{MainLoop::kWgmma,   16,  32,   1,    1,     4,      4,     4},
    Family{MainLoop::kWgmma,   48,  64,   1,    1,     4,      2,     5},
    Family{MainLoop::kWgmma,   80, 128,   1,    1,     4,      1,     6},
    Family{MainLoop::kWgmma,   16,  32,   1,    1,     8,      4,     4},
    Family{MainLoop::kWgmma,   48,  64,   1,    1,     8,      2,     5},
};
// clang-format on

Tiling member_of(const Family& family, int tokens) {
  Tiling tiling{family.loop,          tokens,       family.width, family.slices, family.cluster,
                family.blocks_per_sm, family.stages};
  // Staging pays in the tiling that large M uses, where a block has many tiles to store.
  if (k_splits(tiling) == 1 && tiling.width == 4 && tokens > 64) tiling.staged_tokens = tokens / 2;
  return tiling;
}

}  // namespace

std::optional<Tiling> fit(Tiling tiling, layout::RecordFormat format) {
  const int budget = kSharedBytesPerSm / tiling.blocks_per_sm - kReservedBytesPerBlock;
  while (tiling.stages >= 2 && plan_shared(tiling, format).bytes > budget) --tiling.stages;
  if (tiling.stages < 2) return std::nullopt;
  return tiling;
}

std::vector<Tiling> tilings_for(layout::RecordFormat format) {
  std::vector<Tiling> tilings;
  for (const int tokens : kTokenCounts) {
    for (const Family& family : kFamilies) {
      if (tokens < family.fewest_tokens || tokens > family.most_tokens) continue;
      if (const auto tiling = fit(member_of(family, tokens), format)) tilings.push_back(*tiling);
    }
  }
  return tilings;
}

std::string name_of(const Tiling& tiling) {
  return concatenate(tiling.loop == MainLoop::kWgmma ? "wgmma" : "small", "-t", tiling.tokens, "-n",
                     most_bands(tiling) * band_slabs(tiling) * layout::kSlabChannels, "-s",
                     tiling.slices, "-c", tiling.cluster, "-b", tiling.blocks_per_sm);
}

}  // namespace needlefish::cuda
