#include "cuda/tilings.h"

#include <array>
#include <span>

#include "core/errors.h"

namespace needlefish::cuda {
namespace {

using layout::MainLoop;
using layout::Tiling;

constexpr int kReservedBytesPerBlock = 1024;

// A shape of block, and the range of token counts that it is used with.
struct Family {
  MainLoop loop;
  int fewest_tokens;
  int most_tokens;
  int width;
  int slices;
  int cluster;
  int blocks_per_sm;
  int stages;
  int token_warps = 1;
};

constexpr std::array kHopperTokens{4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192};
constexpr std::array kPortableTokens{4, 8, 16, 32, 48, 64, 96, 128};

// Stages keep about 64 KiB of weights in flight on an SM. Less starves it; with more, SMs draw
// unevenly and the last one ends later.
// clang-format off
constexpr std::array kHopperFamilies{
    //                         tokens   width slices cluster blocks stages
    Family{MainLoop::kSmallM,   4,   8,   1,    8,     1,      4,     2},
    Family{MainLoop::kSmallM,   4,   4,   1,   16,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,   8,   1,    4,     1,      6,     2},
    Family{MainLoop::kSmallM,   8,  16,   2,    8,     1,      2,     2},
    Family{MainLoop::kSmallM,   4,   8,   2,    4,     4,      4,     2},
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

constexpr std::array kPortableFamilies{
    //                         tokens   width slices cluster blocks stages token warps
    Family{MainLoop::kSmallM,   4,   4,   1,    8,     1,      4,     2},
    Family{MainLoop::kSmallM,   4,   4,   1,   16,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,  16,   2,    8,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,  32,   2,    4,     1,      2,     3},
    Family{MainLoop::kSmallM,  16,  32,   4,    4,     1,      2,     3},
    Family{MainLoop::kMma,     32,  32,   2,    2,     1,      2,     3},
    Family{MainLoop::kMma,     32,  32,   2,    4,     1,      1,     2},
    Family{MainLoop::kMma,     16,  64,   4,    1,     1,      2,     3},
    Family{MainLoop::kMma,     16,  64,   4,    2,     1,      1,     3},
    Family{MainLoop::kMma,     64,  64,   2,    2,     1,      1,     3,     2},
    Family{MainLoop::kMma,     96, 128,   4,    1,     1,      1,     3,     2},
};
// clang-format on

Tiling member_of(const Family& family, int tokens) {
  Tiling tiling{family.loop,          tokens,       family.width, family.slices, family.cluster,
                family.blocks_per_sm, family.stages};
  tiling.token_warps = family.token_warps;
  // Staging pays in the tiling that large M uses, where a block has many tiles to store.
  if (is_persistent(tiling) && tiling.width == 4 && tokens > 64) tiling.staged_tokens = tokens / 2;
  return tiling;
}

}  // namespace

std::optional<Tiling> fit(Tiling tiling, layout::RecordFormat format,
                          const Architecture& architecture) {
  const int most_stages = tiling.stages;
  for (; tiling.blocks_per_sm >= 1; --tiling.blocks_per_sm) {
    const int budget =
        architecture.shared_bytes_per_sm / tiling.blocks_per_sm - kReservedBytesPerBlock;
    for (tiling.stages = most_stages; tiling.stages >= 2; --tiling.stages) {
      if (plan_shared(tiling, format).bytes <= budget) return tiling;
    }
  }
  return std::nullopt;
}

std::vector<Tiling> tilings_for(layout::RecordFormat format, const Architecture& architecture) {
  std::span<const int> token_counts = kPortableTokens;
  std::span<const Family> families = kPortableFamilies;
  if (architecture.is_hopper()) {
    token_counts = kHopperTokens;
    families = kHopperFamilies;
  }
  std::vector<Tiling> tilings;
  for (const int tokens : token_counts) {
    for (const Family& family : families) {
      if (tokens < family.fewest_tokens || tokens > family.most_tokens) continue;
      const auto tiling = fit(member_of(family, tokens), format, architecture);
      if (tiling) tilings.push_back(*tiling);
    }
  }
  return tilings;
}

std::string name_of(const Tiling& tiling) {
  constexpr std::array kLoops{"small", "wgmma", "mma"};
  return concatenate(kLoops.at(static_cast<std::size_t>(tiling.loop)), "-t", tiling.tokens, "-n",
                     most_bands(tiling) * band_slabs(tiling) * layout::kSlabChannels, "-s",
                     tiling.slices, "-c", tiling.cluster, "-b", tiling.blocks_per_sm);
}

}  // namespace needlefish::cuda
