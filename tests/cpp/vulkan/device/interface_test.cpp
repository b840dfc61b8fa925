// The public classes, the choice of tilings, and drivers that go wrong.
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "edge/vulkan_program.h"
#include "tests/cpp/support/programs.h"
#include "tests/cpp/support/support.h"
#include "tests/cpp/vulkan/device/test_device.h"
#include "vulkan/tiling.h"

namespace needlefish {
namespace {

using namespace testing_support;

constexpr std::int64_t kSize = 64;
constexpr std::int64_t kRows = 3;

// A square weight, packed for both families, and two layers that apply it in turn.
struct TwoLayers {
  TwoLayers() {
    pack(weight.view(), layout, bytes);
    const Packed on_cpu(weight);
    std::vector<float> hidden(x.size());
    const auto rows = [](const std::vector<float>& values) {
      return MatrixView{values.data(), FloatType::kFloat32, kRows, kSize, kSize};
    };
    linear({rows(x), on_cpu.view(), nullptr, Activation::kRelu, hidden.data()}, {});
    linear({rows(hidden), on_cpu.view(), nullptr, Activation::kNone, expected.data()}, {});
  }

  void expect_result(std::span<const float> y) const {
    ASSERT_EQ(y.size(), expected.size());
    for (std::size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], expected[i], 1e-6);
  }

  // The self-check compiles the same pipeline.
  QuantizedWeight weight = random_weight("w8a8-zp", kSize, kSize, FloatType::kBFloat16);
  PackedLayout layout = plan_layout(weight.info, {}, DeviceFamily::kVulkan);
  std::vector<std::byte> bytes = std::vector<std::byte>(packed_bytes(layout));
  std::vector<float> x = normal_values(kRows * kSize, 0);
  std::vector<float> expected = x;
};

class VulkanInterface : public VulkanTest {
 protected:
  // The ranges are 1024 bytes apart, and hold x, the hidden rows, y and the scratch memory.
  [[nodiscard]] vulkan::LinearCall call(int from, int to) const {
    return {.x = tensors_.range(1024 * from, 1024),
            .rows = kRows,
            .layout = layers_.layout,
            .weight = weight_.range(),
            .y = tensors_.range(1024 * to, 1024),
            .scratch = tensors_.range(3072, 1024)};
  }

  TwoLayers layers_;
  vulkan::Kernels kernels_{device().handles};
  vulkan::DeviceBuffer weight_ = queue().upload(layers_.bytes);
  vulkan::DeviceBuffer tensors_{queue().driver(), 4096, vulkan::Memory::kHost};
};

TEST_F(VulkanInterface, ChainsLayersInTheCallersCommandBuffer) {
  kernels_.self_check(device().queue, device().queue_family);
  auto* const values = reinterpret_cast<float*>(tensors_.data());
  std::ranges::copy(layers_.x, values);
  vulkan::LinearCall first = call(0, 1);
  first.activation = Activation::kRelu;
  EXPECT_EQ(kernels_.scratch_bytes(first), 512);
  std::optional<vulkan::Recorder> recorder;
  queue().run([&](vulkan::Commands& commands) {
    recorder.emplace(kernels_, commands.buffer());
    for (int round = 0; round < 10; ++round) {  // They need more than one pool of descriptors.
      recorder->linear(first);
      recorder->linear(call(1, 2));
    }
  });
  layers_.expect_result({values + 512, layers_.x.size()});
}

TEST_F(VulkanInterface, RefusesABadCallBeforeItRecordsAnything) {
  using Call = vulkan::LinearCall;
  const std::vector<std::pair<void (*)(Call&), std::string_view>> cases{
      {[](Call& bad) { bad.x = {}; }, "x must have a buffer"},
      {[](Call& bad) { bad.scratch = {}; }, "the scratch memory must have a buffer"},
      {[](Call& bad) { bad.norm.emplace(); }, "the norm's weight must have a buffer"},
      {[](Call& bad) { bad.norm = {bad.x, -1}; }, "epsilon must be finite and not negative"},
      {[](Call& bad) { bad.y.size = 764; }, "y must have a size of at least 768 bytes, got 764"},
      {[](Call& bad) { bad.weight.size = VK_WHOLE_SIZE; }, "the weight must have a size"},
      {[](Call& bad) { bad.bias = {bad.x.buffer, 2, 256}; }, "the offset of the bias must be"},
      {[](Call& bad) { bad.residual = bad.y; }, "y must overlap no other operand"},
      {[](Call& bad) { bad.rows = -1; }, "rows, got -1"},
      {[](Call& bad) { bad.activation = static_cast<Activation>(99); }, "the number 99"},
      {[](Call& bad) { bad.layout.family = DeviceFamily::kCpu; }, "got one packed for cpu"},
      {[](Call& bad) { bad.layout.slots = 9; }, "slots must suit its weight"}};
  queue().run([&](vulkan::Commands& commands) {
    vulkan::Recorder recorder(kernels_, commands.buffer());
    for (const auto& [spoil, message] : cases) {
      Call bad = call(0, 1);
      spoil(bad);
      EXPECT_TRUE(refuses([&] { recorder.linear(bad); }, {message}));
    }
  });
  EXPECT_TRUE(refuses([] { vulkan::Kernels{{}}; }, {"got a null one"}));
}

TEST_F(VulkanInterface, ValidationSeesAWriteOutOfBounds) {
  if (!validates()) GTEST_SKIP() << "NEEDLEFISH_VULKAN_VALIDATE is not set.";
  // The layer compares a write with the size of the buffer, and not with that of the range.
  const vulkan::DeviceBuffer too_small(queue().driver(), 16, vulkan::Memory::kDevice);
  vulkan::Bindings bindings{};
  bindings[vulkan::shader::kInputBinding] = tensors_.range(0, 1024);
  bindings[vulkan::shader::kOutputBinding] = too_small.range();
  queue().run([&](vulkan::Commands& commands) {
    commands.dispatch({vulkan::Shader::kAddParts, {8}}, bindings, {.rows = 1, .n = 8, .parts = 1},
                      {});
  });
  EXPECT_FALSE(take_complaints().empty());
}

TEST(VulkanTilings, TheChoiceFitsTheSmallestDeviceAndALargeOne) {
  const vulkan::DeviceTraits large{
      vulkan::DeviceKind::kDiscrete, true, vulkan::Fragment{16, 16, 16}, 32, 1024, 49152};
  for (const char* scheme : {"w4a16-g16-zp", "w8a8-g16-zp", "w16a16"}) {
    const PackedLayout layout =
        plan_layout(random_weight(scheme, 16, 4096).info, {}, DeviceFamily::kVulkan);
    for (int rows = 1; rows < 200; ++rows) {
      const vulkan::Product product{layout, FloatType::kFloat16, rows};
      for (const vulkan::DeviceTraits& device : {vulkan::DeviceTraits{}, large}) {
        const vulkan::Tiling tiling = choose_tiling(product, device);
        ASSERT_TRUE(can_run(vulkan::Tiling::parse(to_string(tiling)), product, device));
        EXPECT_EQ(tiling.kernel == vulkan::Kernel::kMatrix,
                  device.fragment && rows > 4 &&
                      layout.info.scheme.activation == ActivationElement::kFloat);
      }
    }
  }
  for (const char* text :
       {"", "tiled", "tiles:8x16:2x4:s1:r1:d1:p1", "tiled:8x16:2x4:s1:r1:d1:p"}) {
    EXPECT_TRUE(refuses([&] { vulkan::Tiling::parse(text); }, {"a tiling must be written"}));
  }
}

// Each of these was the fastest on an H100.
TEST(VulkanTilings, KIsSplitOnlyIfCoresWouldBeIdle) {
  const vulkan::DeviceTraits h100{
      vulkan::DeviceKind::kDiscrete, true, vulkan::Fragment{16, 16, 16}, 32, 1024, 49152, 132};
  PackedLayout layout =
      plan_layout(random_weight("w4a16-g32", 16, 4096).info, {}, DeviceFamily::kVulkan);
  const auto parts = [&](std::int64_t rows, std::int64_t n) {
    layout.info.n = n;
    return choose_tiling({layout, FloatType::kFloat16, rows}, h100).parts;
  };
  EXPECT_EQ(parts(16, 4096), 8);
  EXPECT_EQ(parts(512, 4096), 1);
  EXPECT_EQ(parts(512, 6144), 2);
  EXPECT_EQ(parts(512, 28672), 1);
}

// It stands between the library and the real driver, counts submissions and makes faults.
class FaultyDriver : public testing::Test {
 protected:
  static inline bool skips_a_workgroup = false;
  static inline bool is_lost = false;
  static inline int submissions = 0;

  static PFN_vkVoidFunction VKAPI_CALL loader(VkInstance instance, const char* name) {
    const PFN_vkVoidFunction real = vulkan::system_loader()(instance, name);
    if (std::string_view(name) != "vkGetDeviceProcAddr") return real;
    return wrap(real, real_lookup_, device_function);
  }

  static std::string failure_of(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  }

  void TearDown() override { skips_a_workgroup = is_lost = false; }

 private:
  template <typename Function>
  static PFN_vkVoidFunction wrap(PFN_vkVoidFunction real, Function& kept, Function wrapper) {
    kept = reinterpret_cast<Function>(real);
    return reinterpret_cast<PFN_vkVoidFunction>(wrapper);
  }

  static PFN_vkVoidFunction VKAPI_CALL device_function(VkDevice device, const char* name) {
    const PFN_vkVoidFunction real = real_lookup_(device, name);
    if (std::string_view(name) == "vkCmdDispatch") return wrap(real, real_dispatch_, dispatch);
    return std::string_view(name) == "vkWaitForFences" ? wrap(real, real_wait_, wait) : real;
  }

  static void VKAPI_CALL dispatch(VkCommandBuffer buffer, std::uint32_t x, std::uint32_t y,
                                  std::uint32_t z) {
    real_dispatch_(buffer, x, skips_a_workgroup && y > 1 ? y - 1 : y, z);
  }

  static VkResult VKAPI_CALL wait(VkDevice device, std::uint32_t count, const VkFence* fences,
                                  VkBool32 all, std::uint64_t timeout) {
    ++submissions;
    const VkResult result = real_wait_(device, count, fences, all, timeout);
    return is_lost ? VK_ERROR_DEVICE_LOST : result;
  }

  static inline PFN_vkGetDeviceProcAddr real_lookup_ = nullptr;
  static inline PFN_vkCmdDispatch real_dispatch_ = nullptr;
  static inline PFN_vkWaitForFences real_wait_ = nullptr;
};

TEST_F(FaultyDriver, OneThatIsWrongIsNeverUsed) {
  skips_a_workgroup = true;
  EXPECT_NE(failure_of([] { edge::VulkanRuntime{loader}; }).find("failed the self-check"),
            std::string::npos);
}

TEST_F(FaultyDriver, AProgramTakesOneSubmissionAndGivesNoNumbersOnceTheDeviceIsLost) {
  const TwoLayers layers;
  const auto program =
      edge::Program::parse(two_layers(layers.layout, edge::Rule::kScheme).finish());
  const std::array<std::span<const std::byte>, 1> constants{layers.bytes};
  const std::array<std::int32_t, 2> sizes{kRows, kSize};
  OneInput arguments;
  arguments.x = {layers.x.data(), edge::ElementType::kFloat32, sizes};
  edge::VulkanRuntime runtime(loader);

  submissions = 0;
  const edge::VulkanProgram first(program, constants, runtime);
  const edge::VulkanProgram second(program, constants, runtime);
  EXPECT_EQ(submissions, 1);  // Four layers share one upload.
  second.run(arguments);
  EXPECT_EQ(submissions, 2);
  layers.expect_result(arguments.y.at(0));

  for (const bool says_so : {true, false}) {
    is_lost = says_so;
    EXPECT_EQ(failure_of([&] { first.run(arguments); }),
              "vulkan: could not finish its work: the device was lost");
  }
  EXPECT_EQ(arguments.y.size(), 1);
}

}  // namespace
}  // namespace needlefish
