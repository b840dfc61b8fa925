#include "cuda/tuning/tilings.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/errors.h"
#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

using layout::MainLoop;
using layout::Tiling;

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
  int strip_warps = 1;
  bool swaps = false;
  bool shares_strip = false;
};

constexpr std::array kHopperTokens{4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256};
constexpr std::array kPortableTokens{4, 8, 16, 32, 48, 64, 96, 128};

// Stages keep about 64 KiB of weights in flight on an SM. Less starves it; with more, SMs draw
// unevenly and the last one ends later.
// clang-format off
constexpr std::array kHopperSmallFamilies{
    //                         tokens   width slices cluster blocks stages
    Family{MainLoop::kSmallM,   4,   8,   1,    8,     1,      4,     2},
    Family{MainLoop::kSmallM,   4,   4,   1,   16,     1,      2,     2},
    Family{MainLoop::kSmallM,   8,   8,   1,    4,     1,      6,     2},
    Family{MainLoop::kSmallM,   8,  16,   2,    8,     1,      2,     2},
    Family{MainLoop::kSmallM,   4,   8,   2,    4,     4,      4,     2},
};

// In their place, for codes of under 4 bits. A slab is then so small that copying x costs as much,
// so more tiles have two slabs. Decoding also outlasts fetching, so it pays to even out the SMs'
// work in halves of a strip, as the last family does.
constexpr std::array kHopperNarrowFamilies{
    Family{MainLoop::kSmallM,   4,   8,   1,    8,     1,      4,     3},
    Family{MainLoop::kSmallM,   4,   8,   2,    4,     1,      4,     2},
    Family{MainLoop::kSmallM,   4,   8,   2,    8,     1,      2,     3},
    Family{MainLoop::kSmallM,  16,  16,   2,    8,     1,      1,     3},
    Family{MainLoop::kWgmma,   16,  16,   7,    1,     2,      1,     5},
};

constexpr std::array kHopperFamilies{
    // All of K in each warpgroup.
    Family{MainLoop::kWgmma,   16, 128,   4,    1,     1,      1,     5},
    Family{MainLoop::kWgmma,   16,  32,   2,    1,     1,      2,     4},
    Family{MainLoop::kWgmma,   80, 128,   2,    1,     1,      1,     6},
    Family{MainLoop::kWgmma,  160, 192,   3,    1,     1,      1,     4},
    // The same, but for a strip that two blocks share.
    Family{MainLoop::kWgmma,   16, 128,   4,    1,     1,      1,     5,     1,   false, true},
    Family{MainLoop::kWgmma,   96, 128,   2,    1,     1,      1,     6,     1,   false, true},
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
    Family{MainLoop::kWgmma,   16,  32,   1,    1,     8,      4,     4},
};

// As well, for 8-bit x. The first has room for two sets of sums; the second halves the decoding.
constexpr std::array kHopperByteFamilies{
    Family{MainLoop::kWgmma,   48, 128,   3,    1,     1,      1,     7},
    Family{MainLoop::kWgmma,  256, 256,   2,    1,     1,      1,     5},
};

// As well, where is_worth_swapping().
constexpr std::array kHopperSwappedFamilies{
    Family{MainLoop::kWgmma,   64,  64,   4,    1,     1,      1,     5,     1,   true},
    Family{MainLoop::kWgmma,   64,  64,   2,    1,     1,      1,     8,     1,   true},
    Family{MainLoop::kWgmma,   64,  64,   1,    1,     1,      1,    12,     1,   true},
    Family{MainLoop::kWgmma,  128, 128,   1,    1,     1,      1,     8,     1,   true},
    Family{MainLoop::kWgmma,  128, 128,   4,    1,     1,      1,     4,     1,   true},
    Family{MainLoop::kWgmma,  128, 128,   3,    1,     1,      1,     6,     1,   true},
    Family{MainLoop::kWgmma,  128, 128,   2,    1,     1,      1,     8,     1,   true},
    Family{MainLoop::kWgmma,  192, 192,   2,    1,     1,      1,     6,     1,   true},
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
    Family{MainLoop::kMma,    128, 128,   2,    1,     1,      1,     3,     4},
};
// clang-format on

// For experts whose records are so large that no other tiling fits in 100 KiB of shared memory.
constexpr Family kLeanestFamily{MainLoop::kMma, 32, 32, 2, 1, 1, 1, 3};

struct Catalogue {
  std::span<const int> token_counts;
  std::span<const Family> families;
  std::span<const Family> small_families;
  std::span<const Family> narrow_families;
  std::span<const Family> byte_families;
  std::span<const Family> swapped_families;
};

constexpr Catalogue kHopper{kHopperTokens,         kHopperFamilies,     kHopperSmallFamilies,
                            kHopperNarrowFamilies, kHopperByteFamilies, kHopperSwappedFamilies};
constexpr Catalogue kPortable{kPortableTokens, kPortableFamilies};

// Sums can be scaled after any step of mma.sync, but wgmma must drain for it.
bool can_scale_accumulators(const Tiling& tiling, layout::RecordFormat format) {
  return format.slots <= (tiling.loop == MainLoop::kWgmma ? 1 : record_steps(format));
}

// Folding costs the same for any number of tokens, and scaling sums a little for each.
bool should_fold(const Tiling& tiling, const layout::Operands& operands) {
  // FP8 loses more to it than to the tensor cores' own sums, so it is only for those who chose
  // them.
  const bool may_fold = operands.x == layout::Element::kInt8 || operands.fast_accum;
  if (!may_fold || !can_fold(operands.format)) return false;
  if (!can_scale_accumulators(tiling, operands.format)) return true;
  if (tiling.loop == MainLoop::kWgmma) return tiling.tokens > 64;
  // Without FP8 instructions, rounding to it is slow.
  return operands.x == layout::Element::kInt8 &&
         tiling.tokens / tiling.strip_warps * operands.format.slots > 32;
}

Tiling member_of(const Family& family, int tokens, const layout::Operands& operands) {
  Tiling tiling{family.loop,          tokens,       family.width, family.slices, family.cluster,
                family.blocks_per_sm, family.stages};
  tiling.strip_warps = family.strip_warps;
  tiling.swaps = family.swaps;
  tiling.shares_strip = family.shares_strip;
  tiling.folds = should_fold(tiling, operands);
  // Staging pays in the tilings that large M uses, where a block has many tiles to store.
  const bool is_large = bytes_of(operands.x) == 1 ? tokens * tiling.width > 256 : tiling.width == 4;
  const bool takes_pairs = takes_stage_pairs(tiling, operands);
  if (takes_pairs) tiling.stages = 8;  // One more is then worth more than staging strips.
  if (tiling.swaps) {
    tiling.staged_tokens = layout::kWarpgroupRows;
  } else if (is_persistent(tiling) && is_large && tokens > 64 && !takes_pairs &&
             !operands.is_grouped) {
    tiling.staged_tokens = tokens / (tokens > 128 ? 4 : 2);
  }
  return tiling;
}

bool is_worth_swapping(const layout::Operands& operands) {
  if (operands.format.is_sparse) return false;  // Only the first operand can be.
  if (operands.x_is_pruned ||
      operands.token_parameters == layout::TokenParameters::kScaleForEachRecord) {
    return true;
  }
  // Its largest tile has registers to move FP8 sums to fp32 in two passes.
  return operands.format == layout::RecordFormat{layout::Code::kFp8Direct} && !operands.fast_accum;
}

// Weights that need no decoding are multiplied faster than L2 can hand them out.
bool is_worth_multicasting(const Tiling& tiling, layout::RecordFormat format) {
  return is_direct(format.code) && is_persistent(tiling) &&
         (tiling.tokens == 64 || tiling.tokens == 96 || tiling.tokens == 128);
}

bool suits_weight(const Tiling& tiling, const layout::Operands& operands) {
  // A slab of a foreign record does not lie apart from the others.
  if (tiling.loop == MainLoop::kSmallM && is_foreign(operands.format)) return false;
  if (tiling.shares_strip && !can_share_strip(tiling, operands)) return false;
  // Experts have tiles enough without a split of K, and each has only a few runs of tokens.
  return !operands.is_grouped ||
         (k_splits(tiling) == 1 && tiling.multicast == 1 && !compresses_x(tiling, operands));
}

bool has_registers(const Tiling& tiling, const layout::Operands& operands) {
  if (looks_up_groups(operands.format) && tiling.loop != MainLoop::kWgmma) {
    return tiling.tokens <= 32;  // Larger tilings spill, even if warps share out their tokens.
  }
  if (bytes_of(operands.x) == 2) return true;
  // Small groups and sparse codes take more to decode on both roads of Scaling::kByStrip.
  const layout::Scaling scaling = scaling_of(tiling, operands);
  const bool decodes_more = scaling == layout::Scaling::kByStrip &&
                            (operands.format.is_sparse || operands.format.slots > 1);
  if (tiling.loop != MainLoop::kWgmma) {
    const bool is_tight = scaling == layout::Scaling::kOnAccumulators || decodes_more;
    return !is_tight || tiling.tokens / tiling.strip_warps <= 32;
  }
  return spare_registers(tiling, operands) >=
         working_registers(tiling, operands) + (decodes_more ? 16 : 0);
}

}  // namespace

std::optional<Tiling> fit(Tiling tiling, const layout::Operands& operands,
                          const Architecture& architecture) {
  if (!suits_weight(tiling, operands) || !has_registers(tiling, operands)) return std::nullopt;
  // Hopper has FP8 in wgmma alone. What ptxas makes of a sparse mma.sync is long, and spills.
  if (architecture.is_hopper() && tiling.loop != MainLoop::kWgmma && operands.format.is_sparse &&
      operands.x == layout::Element::kFloat8E4M3) {
    return std::nullopt;
  }
  const int most_stages = tiling.stages;
  // A consumer holds two stages at once, so a ring that a pair table leaves only two would stall.
  const int fewest_stages = has_pair_table(tiling, operands.format) ? 3 : 2;
  for (; tiling.blocks_per_sm >= 1; --tiling.blocks_per_sm) {
    const int budget =
        architecture.shared_bytes_per_sm / tiling.blocks_per_sm - kReservedBytesPerBlock;
    for (tiling.stages = most_stages; tiling.stages >= fewest_stages; --tiling.stages) {
      if (plan_shared(tiling, operands).bytes <= budget) return tiling;
    }
  }
  return std::nullopt;
}

std::vector<Tiling> tilings_for(const layout::Operands& operands,
                                const Architecture& architecture) {
  const Catalogue& catalogue = architecture.is_hopper() ? kHopper : kPortable;
  std::vector<Tiling> tilings;
  const auto add_members = [&](std::span<const Family> families, int tokens) {
    for (const Family& family : families) {
      if (tokens < family.fewest_tokens || tokens > family.most_tokens) continue;
      auto tiling = fit(member_of(family, tokens, operands), operands, architecture);
      if (!tiling) continue;
      tilings.push_back(*tiling);
      tiling->multicast = 2;
      if (is_worth_multicasting(*tiling, operands.format) && suits_weight(*tiling, operands))
        tilings.push_back(*tiling);
    }
  };
  const bool is_narrow = stored_bits(operands.format) < 4;
  for (const int tokens : catalogue.token_counts) {
    add_members(is_narrow ? catalogue.narrow_families : catalogue.small_families, tokens);
    add_members(catalogue.families, tokens);
    if (bytes_of(operands.x) == 1) add_members(catalogue.byte_families, tokens);
    if (is_worth_swapping(operands)) add_members(catalogue.swapped_families, tokens);
  }
  if (tilings.empty()) add_members(std::span(&kLeanestFamily, 1), kLeanestFamily.most_tokens);
  return tilings;
}

int shared_bytes_at_launch(const Tiling& tiling, const layout::Operands& operands,
                           const Architecture& architecture) {
  const int needed = plan_shared(tiling, operands).bytes;
  if (!is_persistent(tiling) && !tiling.shares_strip) return needed;
  const int too_small =
      architecture.shared_bytes_per_sm / (tiling.blocks_per_sm + 1) - kReservedBytesPerBlock;
  return std::max(needed, too_small + layout::kLineBytes);
}

std::string name_of(const Tiling& tiling) {
  constexpr std::array kLoops{"small", "wgmma", "mma"};
  return concatenate(kLoops.at(static_cast<std::size_t>(tiling.loop)), "-t", tiling.tokens, "-n",
                     most_bands(tiling) * band_slabs(tiling) * layout::kSlabChannels, "-s",
                     tiling.slices, "-c", tiling.cluster, "-b", tiling.blocks_per_sm,
                     tiling.multicast > 1 ? "-multicast" : "", tiling.swaps ? "-swap" : "",
                     tiling.shares_strip ? "-share" : "", tiling.folds ? "-fold" : "");
}

}  // namespace needlefish::cuda
