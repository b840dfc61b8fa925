#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "cuda/pack/sections.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/cost_model.h"
#include "cuda/tuning/tilings.h"
#include "layout/shared_plan.h"
#include "needlefish/quantize.h"
#include "tests/cpp/support/support.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;
using layout::Operands;
using layout::TokenParameters;

constexpr Operands kUsual{.format = {.scale = Element::kBFloat16}};
constexpr Operands kBlockFp8{Element::kFloat8E4M3,
                             {Code::kFp8Direct, Element::kFloat32},
                             TokenParameters::kScaleForEachRecord};
constexpr std::array kOperands{
    kUsual,
    Operands{.format = {Code::kInt8, Element::kFloat32, Element::kFloat32, 8}},  // The largest.
    Operands{Element::kInt8, {Code::kInt4ToInt8, Element::kBFloat16}, TokenParameters::kScale},
    Operands{Element::kInt8,
             {Code::kInt4ToInt8, Element::kFloat32, Element::kUInt8, 8},
             TokenParameters::kScale},
    Operands{Element::kInt8, {Code::kInt8Direct}, TokenParameters::kScaleAndZeroPoint},
    Operands{Element::kFloat8E4M3, {Code::kInt4ToFp8, Element::kBFloat16}, TokenParameters::kScale},
    kBlockFp8,
    Operands{.format = {.scale = Element::kBFloat16, .is_sparse = true}},
    Operands{Element::kFloat8E4M3,
             {.code = Code::kFp8Direct, .is_sparse = true},
             TokenParameters::kScale},
    Operands{.x = Element::kFloat8E4M3,
             .format = {Code::kFp8Direct},
             .token_parameters = TokenParameters::kScale,
             .x_is_pruned = true},
};

Problem problem_of(std::int64_t m, std::int64_t n, std::int64_t k,
                   const Operands& operands = kUsual, int multiprocessors = 132,
                   const char* architecture = "sm_90") {
  return {operands,
          m,
          n,
          layout::ceil_div<std::int64_t>(k, layout::kRecordInputs),
          multiprocessors,
          architecture_named(architecture)};
}

void expect_covers(const Plan& plan, const Problem& problem) {
  const auto& [tiling, grid, blocks, parts] = plan;
  EXPECT_TRUE(parts == 1 || parts * part_bytes(problem.m, problem.n) <= 16 << 20);
  SCOPED_TRACE(testing::Message() << name_of(tiling) << ", " << problem.m << " x " << problem.n);
  const int band_channels = band_slabs(tiling) * layout::kSlabChannels;
  EXPECT_EQ(grid.token_tiles, layout::ceil_div<std::int64_t>(
                                  problem.m, std::int64_t{tiling.tokens} * tiling.multicast));
  EXPECT_EQ(grid.columns * grid.narrow_width + grid.wide_columns,
            layout::ceil_div<std::int64_t>(problem.n, band_channels));
  EXPECT_GE(grid.narrow_width, 1);
  EXPECT_LE(tile_at(grid, 0).width, most_bands(tiling));
  EXPECT_LT(plan_shared(tiling, problem.operands).bytes * tiling.blocks_per_sm,
            problem.architecture.shared_bytes_per_sm);
  if (!is_persistent(tiling)) {
    EXPECT_EQ(blocks, grid.tiles * cluster_blocks(tiling));
  } else {
    EXPECT_TRUE(blocks >= 1 && blocks <= grid.tiles * tiling.multicast &&
                blocks % tiling.multicast == 0);
  }
}

TEST(Chooser, EveryPlanCoversItsProblem) {
  for (const Operands& operands : kOperands) {
    for (const auto& [multiprocessors, architecture] :
         {std::pair{1, "sm_90"}, {7, "sm_90"}, {132, "sm_90"}, {108, "sm_80"}, {82, "sm_86"}}) {
      for (const std::int64_t m : {1, 5, 33, 257, 16384}) {
        for (const std::int64_t n : {1, 17, 1408, 128256}) {
          const Problem problem = problem_of(m, n, 7392, operands, multiprocessors, architecture);
          expect_covers(choose_plan(problem), problem);
          for (const auto& tiling : tilings_for(operands, problem.architecture)) {
            expect_covers(plan_with(tiling, problem), problem);
          }
        }
      }
    }
  }
}

// The operands of every scheme that parses, with each type of scale. Many are alike.
std::vector<Operands> operands_of_every_scheme() {
  std::vector<std::string> schemes{"w2", "w3", "w4", "w8", "wfp8"};
  for (const std::vector<const char*>& parts :
       std::vector<std::vector<const char*>>{{"a16", "a8", "a4", "afp8"},
                                             {"", "-g16", "-g32", "-g64", "-g128"},
                                             {"", "-zp", "-fzp"},
                                             {"", "-2of4"},
                                             {"", "-ag128", "-azp", "-a2of4"}}) {
    std::vector<std::string> longer;
    for (const std::string& start : schemes) {
      for (const char* part : parts) longer.push_back(start + part);
    }
    schemes = longer;
  }
  schemes.insert(schemes.end(), {"nvfp4", "mxfp4"});

  std::vector<Operands> all;
  for (const std::string& text : schemes) {
    if (testing_support::refuses([&] { Scheme::parse(text); }, {})) continue;
    for (const FloatType type : testing_support::kFloatTypes) {
      const WeightInfo info = quantized_info({nullptr, type, 64, 512, 512}, Scheme::parse(text));
      const Sections sections(plan_layout(info, {}, DeviceFamily::kCuda));
      for (const bool fast_accum : {false, true}) {
        const Operands operands = sections.operands(FloatType::kBFloat16, fast_accum);
        if (std::ranges::find(all, operands) == all.end()) all.push_back(operands);
      }
    }
  }
  return all;
}

TEST(Chooser, EveryFormatHasAPlanOnEveryArchitecture) {
  const std::vector<Operands> all = operands_of_every_scheme();
  EXPECT_GT(all.size(), 300);
  for (Operands operands : all) {
    for (const char* architecture : {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"}) {
      for (const int experts : {1, 8}) {
        operands.is_grouped = experts > 1;
        Problem problem = problem_of(experts > 1 ? 300 : 1, 256, 512, operands, 82, architecture);
        problem.experts = experts;
        EXPECT_GT(choose_plan(problem).blocks, 0);
      }
    }
  }
}

TEST(Chooser, RefusesAGpuInWhichNoTilingFits) {
  Problem problem = problem_of(16, 256, 512, kUsual, 82, "sm_86");
  problem.architecture.shared_bytes_per_sm = 2048;
  EXPECT_TRUE(testing_support::refuses([&] { choose_plan(problem); }, {"2048 bytes"}));
}

TEST(Chooser, ANewGpuGetsATargetThatAnOldCompilerHas) {
  const auto target = [](int capability) { return compiler_target({capability, 100 * 1024}); };
  EXPECT_EQ(target(87), "sm_86");
  EXPECT_EQ(target(90), "sm_90a");
  EXPECT_EQ(target(103), "sm_100");
  EXPECT_EQ(target(110), "compute_100");
  EXPECT_EQ(target(121), "sm_120");
  EXPECT_EQ(target(130), "compute_120");
}

TEST(Chooser, AnSmHasNoRoomForMoreThanItsShareOfPersistentBlocks) {
  const Architecture hopper = architecture_named("sm_90");
  int checked = 0;
  for (const Operands& operands : kOperands) {
    for (const auto& tiling : tilings_for(operands, hopper)) {
      if (!is_persistent(tiling)) continue;
      const int bytes = shared_bytes_at_launch(tiling, operands, hopper);
      EXPECT_GE(bytes, plan_shared(tiling, operands).bytes);
      EXPECT_EQ(hopper.shared_bytes_per_sm / (bytes + kReservedBytesPerBlock), tiling.blocks_per_sm)
          << name_of(tiling);
      ++checked;
    }
  }
  EXPECT_GT(checked, 0);
}

TEST(Chooser, NamesAreDistinct) {
  for (const char* architecture : {"sm_80", "sm_86", "sm_90"}) {
    for (const Operands& operands : kOperands) {
      std::set<std::string> names;
      for (const auto& tiling : tilings_for(operands, architecture_named(architecture))) {
        EXPECT_TRUE(names.insert(name_of(tiling)).second) << name_of(tiling);
      }
    }
  }
}

TEST(Chooser, OnlyHopperGetsWgmmaAndClusters) {
  for (const char* architecture : {"sm_80", "sm_86", "sm_89", "sm_100", "sm_120"}) {
    for (const Operands& operands : kOperands) {
      for (const auto& tiling : tilings_for(operands, architecture_named(architecture))) {
        EXPECT_TRUE(tiling.loop != layout::MainLoop::kWgmma && cluster_blocks(tiling) == 1)
            << name_of(tiling);
      }
    }
  }
  EXPECT_TRUE(testing_support::refuses([] { architecture_named("sm_75"); }, {"sm_80", "sm_75"}));
}

TEST(Chooser, EachLoopGetsItsRange) {
  EXPECT_EQ(choose_plan(problem_of(1, 5120, 5120)).tiling.loop, layout::MainLoop::kSmallM);
  const Plan large = choose_plan(problem_of(8192, 5120, 5120));
  EXPECT_EQ(large.tiling.loop, layout::MainLoop::kWgmma);
  EXPECT_EQ(large.blocks, 128);  // Its 1280 tiles take ten waves, as they would on all 132 SMs.
  EXPECT_GT(choose_plan(problem_of(64, 512, 16384)).tiling.cluster, 1);
}

TEST(Chooser, NarrowTilesFillTheLastWaveOfTheMmaLoop) {
  const Problem problem = problem_of(256, 28672, 4096, kUsual, 108, "sm_80");
  const auto tilings = tilings_for(kUsual, problem.architecture);
  const auto spreading = std::ranges::find_if(tilings, [](const layout::Tiling& tiling) {
    return tiling.tokens == 128 && spreads_narrow_tiles(tiling, kUsual);
  });
  ASSERT_NE(spreading, tilings.end());
  // The 224 wide tiles would just start a third wave.
  const layout::TileGrid grid = plan_with(*spreading, problem, /*parts=*/1).grid;
  EXPECT_EQ(tile_at(grid, 0).width, 3);
  EXPECT_LE(grid.tiles, 3 * 108);
}

TEST(Chooser, APrefillHasNoMoreColumnsOrBlocksThanShortenIt) {
  const auto plan_for = [](int m, int n) {
    return plan_named("wgmma-t128-n256-s1-c1-b1", problem_of(m, n, 4096));
  };
  // With a 33rd column, most blocks would still have four wide tiles.
  EXPECT_EQ(plan_for(2048, 8192).grid.columns, 32);
  EXPECT_EQ(plan_for(2048, 8192).blocks, 128);
  // Two tiles of three strips end sooner than two of four.
  EXPECT_EQ(plan_for(1024, 6144).grid.columns, 33);
  EXPECT_EQ(plan_for(1024, 6144).blocks, 132);
}

TEST(Chooser, ATableIsLookedUpInSharedMemoryAtAnyM) {
  for (const int m : {1, 8, 128, 4096}) {
    Problem problem = problem_of(m, 5120, 13824);
    problem.operands.format.code = layout::Code::kTable;
    const layout::Tiling tiling = choose_plan(problem).tiling;
    EXPECT_TRUE(has_pair_table(tiling, problem.operands.format)) << m;
    EXPECT_GE(tiling.stages, 3) << m;
  }
}

TEST(Chooser, APrunedXIsCompressedOnceThatPays) {
  const Operands& pruned = kOperands.back();
  EXPECT_FALSE(compresses_x(choose_plan(problem_of(16, 5120, 20480, pruned)).tiling, pruned));
  EXPECT_TRUE(compresses_x(choose_plan(problem_of(2048, 5120, 20480, pruned)).tiling, pruned));
}

TEST(Chooser, BlockFp8TakesTheLargestSwappedTileInALongPrefill) {
  for (const std::int64_t n : {5120, 25600}) {
    const layout::Tiling tiling = choose_plan(problem_of(4096, n, 5120, kBlockFp8)).tiling;
    EXPECT_TRUE(tiling.swaps && tiling.width == 4) << name_of(tiling);
  }
}

TEST(Chooser, BusyExpertsQuantizeTheirGatedProductInTheEpilogue) {
  Operands gated = kBlockFp8;
  gated.is_grouped = true;
  gated.activation = layout::Activation::kSwiglu;
  for (const std::int64_t rows : {256, 512}) {
    Problem problem = problem_of(64 * rows, 2816, 2048, gated);
    problem.experts = 64;
    const layout::Tiling tiling = choose_plan(problem).tiling;
    EXPECT_TRUE(can_quantize_y(tiling, gated)) << rows << ": " << name_of(tiling);
  }
}

TEST(Chooser, RowsThatAreSlowToCopyAreSharedByMoreChannels) {
  for (const std::int64_t m : {65, 100}) {
    Problem problem = problem_of(m, 5000, 13816);
    problem.rows_split_sectors = true;
    EXPECT_GT(tile_at(choose_plan(problem).grid, 0).width, 1) << m;
  }
}

// A gap in the list of tilings would show as a step.
TEST(Chooser, OneMoreRowNeverCostsMuchMore) {
  for (const std::int64_t n : {1408, 5120, 18944}) {
    double previous = 0;
    for (std::int64_t m = 1; m <= 1100; ++m) {
      const Problem problem = problem_of(m, n, 5120);
      const double time = expected_microseconds(choose_plan(problem), problem);
      if (m > 1) {
        EXPECT_LT(time, 1.25 * previous) << m << " x " << n;
      }
      previous = time;
    }
  }
}

TEST(Chooser, AnInvariantCallSharesOutKAlikeAtEveryM) {
  for (const char* architecture : {"sm_80", "sm_90"}) {
    for (const std::int64_t n : {512, 4096, 28672}) {
      const auto ways_to_add = [&](bool is_invariant) {
        std::set<std::array<int, 4>> ways;
        for (std::int64_t m = 1; m < 10'000; m += 1 + m / 2) {
          Problem problem = problem_of(m, n, 14336, kUsual, 132, architecture);
          problem.is_invariant = is_invariant;
          problem.rows_split_sectors = m % 2 == 0;
          const Plan plan = choose_plan(problem);
          expect_covers(plan, problem);
          EXPECT_FALSE(is_invariant && plan.tiling.shares_strip);
          ways.insert({plan.tiling.slices, plan.tiling.cluster, plan.parts,
                       plan.tiling.loop == layout::MainLoop::kWgmma});
        }
        return ways.size();
      };
      EXPECT_EQ(ways_to_add(true), 1) << architecture << ", " << n;
      EXPECT_GT(ways_to_add(false), 1) << architecture << ", " << n;
    }
  }
}

// A block of the mma loop has one tile, and one more must be left to clear the spare rows.
TEST(Chooser, ExpertsHaveBlocksForTheirWorstOffsets) {
  Operands grouped = kUsual;
  grouped.is_grouped = true;
  for (const int experts : {1, 8, 4096}) {
    for (const std::int64_t m : {1, 9, 257, 32768}) {
      Problem problem = problem_of(m, 1536, 2048, grouped, 108, "sm_80");
      problem.experts = experts;
      for (const auto& tiling : tilings_for(grouped, problem.architecture)) {
        const std::int64_t lone_rows = std::min<std::int64_t>(experts, m) - 1;
        const auto runs = lone_rows + layout::ceil_div<std::int64_t>(m - lone_rows, tiling.tokens);
        const Plan plan = plan_with(tiling, problem);
        EXPECT_GT(plan.blocks, runs * plan.grid.columns) << name_of(tiling) << ", " << m;
        EXPECT_EQ(k_splits(tiling) * plan.parts, 1) << name_of(tiling);
      }
    }
  }
}

TEST(Chooser, RefusesMoreTilesThanAKernelCanCount) {
  EXPECT_TRUE(testing_support::refuses([] { choose_plan(problem_of(1 << 30, 1 << 24, 128)); },
                                       {"too large", "1073741824 x 16777216"}));
}

}  // namespace
}  // namespace needlefish::cuda
