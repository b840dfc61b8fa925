// Launches calls on the mock driver, and compares what they compile with what warming does.
#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "core/errors.h"
#include "cuda/backend.h"
#include "cuda/possible_kernels.h"
#include "cuda/runtime/kernel_cache.h"
#include "layout/arguments.h"
#include "tests/cpp/cuda/runtime/mock_driver.h"
#include "tests/cpp/cuda/runtime/support.h"

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;

struct Case {
  const char* scheme;
  ScaleType scale_type = ScaleType::kBFloat16;
  FloatType x_type = FloatType::kBFloat16;
  std::int64_t n = 1024;
  int first_group = 0;  // If not 0, the columns in the first group of a group_index.
  Activation activation = Activation::kNone;
  bool fast_accum = false;
  bool is_grouped = false;
};

constexpr std::int64_t kInputs = 4096;

const std::array kCases{
    Case{"w4a16-g128"},
    Case{"w4a16-g128-zp", ScaleType::kFloat16, FloatType::kFloat16, 1022},
    Case{.scheme = "w4a16-g128", .scale_type = ScaleType::kFloat16, .first_group = 128},
    Case{.scheme = "w4a16-g128", .first_group = 16},
    Case{.scheme = "w4afp8-g128", .first_group = 16},
    Case{.scheme = "w8a16-g24", .n = 1023, .activation = Activation::kGelu},
    Case{"mxfp4", ScaleType::kFloat8E8M0},
    Case{"w4a16-g128-2of4"},
    Case{"w4a8-g128", ScaleType::kFloat16, FloatType::kFloat16},
    Case{"w8a8-as-azp", ScaleType::kFloat32},
    Case{"w8a8-g32"},
    Case{.scheme = "wfp8afp8", .scale_type = ScaleType::kFloat32, .fast_accum = true},
    Case{"wfp8afp8-b128x128-ag128", ScaleType::kFloat32},
    Case{"wfp8afp8-a2of4-relu2", ScaleType::kFloat32},
    Case{.scheme = "w4a16-g128", .activation = Activation::kSwiglu},
    Case{.scheme = "w4a16-g32", .n = kInputs, .is_grouped = true},
    Case{.scheme = "w8a8", .activation = Activation::kSwiglu, .is_grouped = true},
};

PackedLayout layout_of(const Case& given) {
  const Scheme scheme = Scheme::parse(given.scheme);
  const std::int64_t group_size = scheme.group_size != 0 ? scheme.group_size : kInputs;
  std::vector<std::int32_t> group_index(given.first_group != 0 ? kInputs : 0);
  // Groups are in turn that size, and as much above the usual one as it is below.
  for (std::int64_t column = 0; column < std::ssize(group_index); ++column) {
    const bool is_second = column % (2 * group_size) >= given.first_group;
    group_index[column] = static_cast<std::int32_t>(column / (2 * group_size) * 2 + is_second);
  }
  return plan_layout({.scheme = scheme,
                      .scale_type = given.scale_type,
                      .n = given.n,
                      .k = kInputs,
                      .groups = (kInputs + group_size - 1) / group_size,
                      .has_group_index = !group_index.empty()},
                     group_index, DeviceFamily::kCuda);
}

GemmOptions options_of(const Case& given, const void* bias = nullptr) {
  return {.epilogue = {bias, given.activation}, .fast_accum = given.fast_accum};
}

// Launches what is chosen for many M, and then each configuration. The mock reads no memory.
void launch_everything(const Case& given) {
  const PackedLayout layout = layout_of(given);
  const std::vector<std::byte> memory(cuda::packed_bytes(layout));
  void* const anywhere = const_cast<std::byte*>(memory.data());
  const Context context{.family = DeviceFamily::kCuda,
                        .allocate_scratch = [&](std::size_t) { return anywhere; }};
  const auto launch = [&](std::int64_t m, const std::string& configuration) {
    for (const std::int64_t step : {1, 2}) {  // A contiguous x with a bias, and a strided without.
      cuda::linear({.x = {anywhere, given.x_type, m, kInputs, step * kInputs, step},
                    .weight = {layout, memory},
                    .y = anywhere,
                    .options = options_of(given, step == 1 ? anywhere : nullptr)},
                   context, configuration);
    }
  };
  for (std::int64_t m = 1; m < 10'000; m += 1 + m / 8) launch(m, "");
  for (const std::string& name : configurations(layout, options_of(given), 0)) launch(16, name);
}

// Without an activation, both layers of a block have this case's kernels.
void launch_experts(const Case& given) {
  const PackedLayout layout = layout_of(given);
  const std::vector<std::byte> memory(2 * expert_stride(layout));
  void* const anywhere = const_cast<std::byte*>(memory.data());
  const Context context{.family = DeviceFamily::kCuda,
                        .allocate_scratch = [&](std::size_t) { return anywhere; }};
  const ExpertsView experts{layout, memory};
  for (const std::int64_t step : {1, 2}) {
    const MatrixView x{anywhere, given.x_type, 16, kInputs, step * kInputs, step};
    for (const std::string& name :
         configurations(layout, options_of(given), 0, /*is_grouped=*/true)) {
      cuda::grouped_linear({.x = x,
                            .experts = experts,
                            .offsets = static_cast<const std::int32_t*>(anywhere),
                            .y = anywhere,
                            .options = options_of(given)},
                           context, name);
    }
    if (given.activation != Activation::kNone) continue;
    cuda::expert_block({.x = x,
                        .weights = {anywhere, FloatType::kFloat32, x.rows, 2, 2},
                        .gate_up = {experts},
                        .down = {experts},
                        .y = anywhere},
                       context);
  }
}

// Each with the source in it.
std::set<std::string> entries_in(const fs::path& folder) {
  std::set<std::string> entries;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    entries.insert((std::ostringstream() << std::ifstream(file).rdbuf()).str());
  }
  return entries;
}

class Warming : public test::RuntimeTest {
 protected:
  void SetUp() override {
    RuntimeTest::SetUp();
    if (const char* real = std::getenv("NEEDLEFISH_NVRTC")) real_nvrtc_ = real;
    setenv("NEEDLEFISH_NVRTC", NEEDLEFISH_MOCK_NVRTC, 1);
  }
  void TearDown() override {
    setenv("NEEDLEFISH_NVRTC", real_nvrtc_.c_str(), 1);
    RuntimeTest::TearDown();
  }

  // Returns what the calls compile, having checked that warming does too.
  std::set<std::string> compare(const Case& given, const Architecture& architecture) {
    fs::remove_all(cache());
    test::with_mock_driver([&](test::MockDriver& mock) {
      mock.capability = architecture.capability;
      mock.shared_bytes_per_sm = architecture.shared_bytes_per_sm;
      (given.is_grouped ? launch_experts : launch_everything)(given);
    });
    std::set<std::string> launched = entries_in(cache());
    fs::remove_all(cache());
    test::in_fresh_process([&] {  // With no driver.
      for (const KernelSource& source :
           possible_kernels(layout_of(given).info, given.x_type, options_of(given), architecture,
                            given.is_grouped)) {
        compile_into_cache(source);
      }
    });
    const std::set<std::string> warmed = entries_in(cache());
    for (const std::string& entry : launched) EXPECT_TRUE(warmed.contains(entry)) << entry;
    if (given.first_group == 0 && (!given.is_grouped || given.activation == Activation::kNone)) {
      EXPECT_EQ(warmed.size(), launched.size());
    }
    return launched;
  }

 private:
  std::string real_nvrtc_;
};

TEST_F(Warming, CompilesAllThatCallsWould) {
  std::set<std::string> launched;
  for (const char* name : {"sm_80", "sm_89", "sm_90"}) {
    for (const Case& given : kCases) {
      SCOPED_TRACE(testing::Message() << name << ", " << to_string(layout_of(given)));
      launched.merge(compare(given, architecture_named(name)));
    }
  }
  const std::string compresses =
      concatenate("pruning)(", static_cast<int>(layout::Pruning::kCompresses), ")");
  for (const char* kind :
       {"needlefish_small_m", "needlefish_wgmma", "needlefish_mma", "needlefish_add_parts",
        "needlefish_prepare", ".is_regular = false", ".widens = true", compresses.c_str(),
        ".y_alignment = 2", "needlefish_route"}) {
    EXPECT_TRUE(testing::Value(launched, testing::Contains(testing::HasSubstr(kind)))) << kind;
  }
}

TEST_F(Warming, CompilesLessIfItKnowsTheGpuAndTheMostRows) {
  constexpr std::int64_t kRows = 600;
  for (const Case& given : {Case{.scheme = "w4a16-g128", .activation = Activation::kSwiglu},
                            Case{"wfp8afp8-b128x128-ag128", ScaleType::kFloat32}}) {
    const PackedLayout layout = layout_of(given);
    const GemmOptions options = options_of(given);
    fs::remove_all(cache());
    test::with_mock_driver([&](test::MockDriver&) {
      const std::vector<std::byte> memory(cuda::packed_bytes(layout));
      void* const anywhere = const_cast<std::byte*>(memory.data());
      const Context context{.family = DeviceFamily::kCuda,
                            .allocate_scratch = [&](std::size_t) { return anywhere; }};
      for (const auto& source : chosen_kernels(layout, given.x_type, options, kRows, context)) {
        compile_into_cache(source);
      }
      const std::size_t warmed = entries_in(cache()).size();
      for (std::int64_t m = 1; m <= kRows; ++m) {
        const MatrixView x{anywhere, given.x_type, m, kInputs, kInputs};
        cuda::linear({.x = x, .weight = {layout, memory}, .y = anywhere, .options = options},
                     context);
      }
      EXPECT_EQ(entries_in(cache()).size(), warmed);
      EXPECT_LT(2 * warmed, configurations(layout, options, 0).size());
    });
  }
}

TEST_F(Warming, SaysWhetherItCompiled) {
  test::in_fresh_process([] {
    EXPECT_TRUE(compile_into_cache(test::store_kernel()));
    EXPECT_FALSE(compile_into_cache(test::store_kernel()));
  });
}

TEST_F(Warming, FailsIfNothingCanBeKept) {
  test::in_fresh_process([this] {
    const auto warm = [] { compile_into_cache(test::store_kernel()); };
    std::ofstream(root() / "new") << "a file, where a folder is needed";
    EXPECT_THAT(warm, test::fails_with("cannot be written"));
    for (const char* name : {"NEEDLEFISH_CACHE_DIR", "XDG_CACHE_HOME", "HOME"}) unsetenv(name);
    EXPECT_THAT(warm, test::fails_with("set NEEDLEFISH_CACHE_DIR"));
  });
}

}  // namespace
}  // namespace needlefish::cuda
