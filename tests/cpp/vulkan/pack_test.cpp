// The Vulkan layout, which needs no device. The folder beside this file tests the shaders.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "needlefish/linear.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

PackedLayout plan(const QuantizedWeight& weight) {
  return plan_layout(weight.info, weight.group_index, DeviceFamily::kVulkan);
}

TEST(VulkanLayout, LosesNothingAndWritesEveryByte) {
  for (const char* scheme : {"w16a16", "w4a16", "w4a16-g16-zp", "w4a8-g24", "w4a8-g256-as-azp",
                             "w8a16-g48", "w8a8-g7-zp-as"}) {
    for (const FloatType type : kFloatTypes) {
      SCOPED_TRACE(scheme);
      QuantizedWeight weight = random_weight(scheme, 19, 275, type);
      for (float& scale : weight.input_scale) scale = 0.3F;
      for (std::int32_t& zero_point : weight.input_zero_point) zero_point = -5;
      const PackedLayout layout = plan(weight);
      EXPECT_EQ(PackedLayout::parse(to_string(layout)), layout);
      const GuardedBytes packed(packed_bytes(layout));
      std::vector<std::byte> over_zeros(packed_bytes(layout));
      pack(weight.view(), layout, packed.bytes(), threads(2));
      pack(weight.view(), layout, over_zeros);
      EXPECT_TRUE(std::ranges::equal(packed.bytes(), over_zeros));
      QuantizedWeight unpacked(weight.info);
      unpack({layout, packed.bytes()}, unpacked.buffers());
      EXPECT_EQ(unpacked, weight);
    }
  }
}

TEST(VulkanLayout, RefusesByNameWhatTheShadersCannotDecode) {
  for (const char* scheme :
       {"w3a16-g32", "w5a16-g32", "nf4", "wiq4a16-g32", "nvfp4", "wfp8a16", "w4a4", "w4afp8",
        "w4a16-g32-fzp", "w4a16-g32-min", "w4a16-g32-k8", "w8a8-2of4"}) {
    const QuantizedWeight weight = random_weight(scheme, 4, 256);
    EXPECT_TRUE(refuses([&] { plan(weight); }, {"a scheme for vulkan must be", scheme}));
  }
  constexpr FloatType kHalf = FloatType::kFloat16;
  EXPECT_TRUE(
      refuses([] { plan(random_weight("w4a16-g32", 4, 64, kHalf, 3)); }, {"a group_index"}));
  EXPECT_TRUE(refuses([] { plan(random_weight("w4a16", 4, 64, kHalf, 0, ChannelScales::kDivide)); },
                      {"got channel_scales"}));
  EXPECT_TRUE(
      refuses([] { PackedLayout::parse("vulkan:v1:w2a16:float16:none:n4:k8:g1:1x128:direct"); },
              {"got w2a16"}));
}

TEST(VulkanLayout, NeverRunsThroughAContext) {
  const PackedLayout layout = plan(random_weight("w4a16", 4, 4));
  const std::vector<std::byte> bytes(packed_bytes(layout));
  std::vector<float> x(4);
  std::vector<float> y(4);
  const LinearCall call{
      .x = {x.data(), FloatType::kFloat32, 1, 4, 4}, .weight = {layout, bytes}, .y = y.data()};
  EXPECT_TRUE(refuses([&] { linear(call, {}); }, {"got one packed for vulkan"}));
  EXPECT_TRUE(
      refuses([&] { linear(call, {.family = DeviceFamily::kVulkan}); }, {"needlefish/vulkan.h"}));
}

}  // namespace
}  // namespace needlefish
