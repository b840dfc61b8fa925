// Column plans, layouts, and packing for CPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "api/run.h"
#include "core/column_plan.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/scales.h"
#include "needlefish/experts.h"
#include "needlefish/packed_weight.h"
#include "tests/cpp/support/support.h"

namespace needlefish {
namespace {

using namespace testing_support;

std::vector<QuantizedWeight> varied_weights() {
  std::vector<QuantizedWeight> weights;
  for (const char* scheme : {"w4a16",          "w4a16-zp",     "w4a16-g1-zp",
                             "w4a16-g8",       "w4a16-g32-zp", "w4a16-g48",
                             "w4a16-g100-zp",  "w4a16-g128",   "w4a16-g512-zp",
                             "w2a16-g16-zp",   "w3a16-t",      "w4a16-g24-fzp",
                             "w8a16",          "w8a16-g32-zp", "w8a16-fzp",
                             "wfp8a16-b8x128", "nvfp4",        "mxfp4",
                             "w5a16-g16-zp",   "w6a8-g48",     "nf4"}) {
    for (const auto& [n, k] : {std::pair{1, 1}, {17, 17}, {32, 232}, {65, 1100}}) {
      const FloatType scale_type = kFloatTypes.at(weights.size() % kFloatTypes.size());
      const ChannelScales use = kChannelScales.at(weights.size() / 6 % kChannelScales.size());
      const bool grouped = Scheme::parse(scheme).group_size != 0;
      weights.push_back(random_weight(scheme, n, k, scale_type, 0, use));
      weights.push_back(random_weight(scheme, n, k, scale_type, grouped ? 11 : 1, use));
    }
  }
  for (const std::string& scheme : gguf_schemes("a16"))
    weights.push_back(random_weight(scheme, 35, 512));
  for (const char* scheme : {"w2a8-2of4", "w3a16-g16-zp-2of4", "w5a16-g20-2of4", "w6a8-zp-2of4"}) {
    for (const int k : {4, 144, 600}) weights.push_back(random_weight(scheme, 35, k));
  }
  return weights;
}

TEST(ColumnPlan, PutsEachColumnOnceInASlotOfItsGroup) {
  for (const QuantizedWeight& weight : varied_weights()) {
    const WeightInfo& info = weight.info;
    SCOPED_TRACE(concatenate(info.scheme, " K = ", info.k, " G = ", info.groups));
    const ColumnPlan plan =
        plan_columns(plan_layout(info, weight.group_index, DeviceFamily::kCpu), weight.group_index);
    const SlotShape shape{plan.slot_size, std::ssize(plan.slot_group), !plan.source_column.empty()};
    ASSERT_EQ(shape, plan_slots(info, weight.group_index));
    ASSERT_TRUE(is_plausible(shape, info));
    const std::int64_t group_size = info.groups == 1 ? info.k : info.scheme.group_size;
    std::vector<int> uses(info.k);
    for (std::int64_t position = 0; position < shape.slots * shape.slot_size; ++position) {
      const std::int64_t column = shape.gathers ? plan.source_column.at(position) : position;
      if (shape.gathers ? column == kNoColumn : column >= info.k) continue;
      ++uses.at(column);
      ASSERT_EQ(plan.slot_group[position / shape.slot_size],
                info.has_group_index ? weight.group_index[column] : column / group_size);
    }
    EXPECT_EQ(uses, std::vector(info.k, 1));
    for (int group = 0; group < info.groups; ++group) {
      EXPECT_GT(std::ranges::count(plan.slot_group, group), 0);
    }
  }
}

TEST(ColumnPlan, TakesTheLargestSlotThatWastesLittle) {
  const auto shape = [](const char* scheme, std::int64_t k) {
    return plan_slots(random_weight(scheme, 1, k).info, {});
  };
  EXPECT_EQ(shape("w4a16", 130), (SlotShape{128, 2, false}));
  EXPECT_EQ(shape("w4a16-g1000", 130), (SlotShape{128, 2, false}));
  EXPECT_EQ(shape("w4a16-g512", 1100), (SlotShape{128, 9, false}));
  EXPECT_EQ(shape("w4a16-g96", 200), (SlotShape{32, 7, false}));
  EXPECT_EQ(shape("w4a16-g8", 64), (SlotShape{16, 8, true}));
  EXPECT_EQ(shape("w4a16-g100", 1000), (SlotShape{16, 70, true}));
  EXPECT_EQ(shape("w4a16-g1000", 2000), (SlotShape{128, 16, true}));

  QuantizedWeight act_order = random_weight("w4a16-g128", 1, 4096, FloatType::kFloat16, 32);
  for (int k = 0; k < 4096; ++k) act_order.group_index[k] = k % 32;
  EXPECT_EQ(plan_slots(act_order.info, act_order.group_index), (SlotShape{128, 32, true}));
}

TEST(PackedLayout, RoundTripsThroughText) {
  for (const QuantizedWeight& weight : varied_weights()) {
    for (const DeviceFamily family : {DeviceFamily::kCpu, DeviceFamily::kCuda}) {
      if (family == DeviceFamily::kCuda && !kHasCuda) continue;
      const PackedLayout layout = plan_layout(weight.info, weight.group_index, family);
      EXPECT_EQ(PackedLayout::parse(to_string(layout)), layout);
    }
  }
}

TEST(PackedLayout, RefusesTextThatPackCouldNotHaveWritten) {
  const std::string good = "cpu:v1:w4a16-g128:float16:none:n64:k256:g2:2x128:direct";
  const auto with = [&](std::string_view part, std::string_view replacement) {
    const std::string text = std::string(good).replace(good.find(part), part.size(), replacement);
    return [=] { PackedLayout::parse(text); };
  };
  EXPECT_EQ(to_string(PackedLayout::parse(good)), good);
  EXPECT_TRUE(refuses(with("v1", "v3"), {"up to version 2 of the cpu layout, got version 3"}));
  EXPECT_TRUE(refuses(with("cpu", "tpu"), {"layout: ", "tpu"}));
  EXPECT_TRUE(refuses(with("direct", "direct:"), {"layout: "}));
  EXPECT_TRUE(refuses(with("none", "add"), {"layout: "}));
  EXPECT_TRUE(refuses(with("float16", "float8_e4m3fn"), {"the scales of w4a16-g128"}));
  EXPECT_TRUE(refuses(with("n64", "n-64"), {"layout: "}));
  EXPECT_TRUE(refuses(with("n64", "n99999999999"), {"layout: "}));
  EXPECT_TRUE(refuses(with("n64", "n99999999"), {"N must be"}));
  EXPECT_TRUE(refuses(with("g2:", "g3:"), {"needs G = 2"}));
  for (const char* slots : {"1x128:direct", "3x128:direct", "4x64:direct", "2x128:spaced",
                            "1x256:indexed", "1x128:indexed", "15x16:indexed", "6x48:indexed",
                            "32x8:indexed", "3x128:indexed", "2147483647x128:indexed"}) {
    EXPECT_TRUE(refuses(with("2x128:direct", slots), {"slots must suit", slots}));
  }
  for (std::size_t length = 0; length < good.size(); ++length) {
    EXPECT_TRUE(refuses([&] { PackedLayout::parse(good.substr(0, length)); }, {"got \""}));
  }
}

TEST(CpuPack, LosesNothing) {
  for (const QuantizedWeight& weight : varied_weights()) {
    const Packed packed(weight, threads(3));
    QuantizedWeight restored(weight.info);
    unpack(packed.view(), restored.buffers(), threads(2));
    EXPECT_EQ(restored, weight) << to_string(packed.layout);
  }
}

TEST(CpuPack, WritesEveryByte) {
  for (const QuantizedWeight& weight : varied_weights()) {
    const Packed over_poison(weight, threads(3));
    const Packed over_zeros(weight);
    std::ranges::fill(over_zeros.bytes, std::byte{0});
    pack(weight.view(), over_zeros.layout, over_zeros.bytes);
    EXPECT_TRUE(std::ranges::equal(over_poison.bytes, over_zeros.bytes));
  }
}

// Exported programs store these bytes. If this fails, raise cpu::kLayoutVersion.
TEST(CpuPack, KeepsNibblesAndBytesAsTheyAreInVersionOne) {
  QuantizedWeight weight({Scheme::parse("w4a16-zp"), ScaleType::kBFloat16, 18, 8, 1});
  std::ranges::copy(std::array{1, 2, 3, 4, 5, 6, 7, 8}, weight.codes.end() - 8);
  weight.scales.back() = std::byte{0x3F};
  weight.zero_points[1] = 0xA;
  weight.zero_points[17] = 0xB;
  const Packed packed(weight);
  const auto at = [&](std::size_t offset) { return std::to_integer<int>(packed.bytes[offset]); };
  EXPECT_EQ(packed.layout.version, 2);
  ASSERT_EQ(packed.bytes.size(), 2048U + 128 + 4);
  EXPECT_EQ((std::array{at(68), at(69), at(70), at(71)}), (std::array{0x51, 0x62, 0x73, 0x84}));
  EXPECT_EQ(at(2048 + 35), 0x3F);
  EXPECT_EQ(at(2048 + 64 + 1), 0xBA);

  for (const auto& [scheme, offset] : {std::pair{"w8a16", 6 * 32 + 1}, {"w8a8", 4 * 32 + 4 + 2}}) {
    QuantizedWeight bytes({Scheme::parse(scheme), ScaleType::kBFloat16, 2, 8, 1});
    bytes.codes[8 + 6] = 0xC7;
    EXPECT_EQ(Packed(bytes).bytes[offset], std::byte{0xC7}) << scheme;
  }
}

TEST(CpuPack, KeepsNarrowCodesAndSuperblocksAsTheyAreInVersionTwo) {
  QuantizedWeight weight({Scheme::parse("w6a16-g16-k8"), ScaleType::kFloat32, 2, 256, 16});
  weight.codes[256 + 2] = 0b000001;
  weight.codes[256 + 6] = 0b110110;  // Its two lowest bits end the first row.
  store_floats(weight.scales.data(), FloatType::kFloat32, 16, std::array{-128.0F, 0.0F, 3.0F});
  const Packed packed(weight);
  const auto at = [&](std::size_t offset) { return std::to_integer<int>(packed.bytes[offset]); };
  constexpr int kScales = 256 * 32 * 6 / 8;
  ASSERT_EQ(packed.bytes.size(), kScales + 64U + 16 * 32 + 16 * 4);
  EXPECT_EQ((std::array{at(4 + 2), at(128 + 4 + 2)}), (std::array{0b10000001, 0b1101}));
  EXPECT_EQ(load_float(&packed.bytes[kScales], FloatType::kFloat16, 1), 1);
  EXPECT_EQ((std::array{at(kScales + 65), at(kScales + 97), at(kScales + 129)}),
            (std::array{0, 128, 131}));
}

// A loaded program names version 1 even if its weight has just been packed in version 2.
TEST(CpuPack, GivesVersionsThatDifferSizesThatDiffer) {
  for (const char* scheme : {"w2a16-g16", "w3a8-g16-zp", "w2a16-g16-2of4", "w3a16-g16-2of4"}) {
    for (int k = 16; k <= 400; k += 16) {
      const QuantizedWeight weight =
          random_weight(scheme, 3, k, FloatType::kFloat16,
                        k == 16 && !std::string_view(scheme).ends_with("2of4") ? 1 : 0);
      const Packed current(weight);
      PackedLayout first = current.layout;
      first.version = 1;
      std::vector<std::byte> bytes(packed_bytes(first));
      pack(weight.view(), first, bytes);
      EXPECT_TRUE(expert_stride(current.layout) < expert_stride(first) ||
                  std::ranges::equal(current.bytes, bytes))
          << to_string(first);
      QuantizedWeight restored(weight.info);
      unpack({first, bytes}, restored.buffers());
      EXPECT_EQ(restored, weight) << to_string(first);
    }
  }
}

TEST(CpuPack, EndsWithTheSumsOfCodesInVersionOne) {
  QuantizedWeight weight({Scheme::parse("w8a8-azp"), ScaleType::kBFloat16, 2, 127, 1});
  weight.codes[127 + 5] = 3;
  const Packed packed(weight);
  std::array<std::uint32_t, 32> sums{};
  std::ranges::copy(packed.bytes.last(sizeof sums),
                    std::as_writable_bytes(std::span(sums)).begin());
  EXPECT_EQ(sums, (std::array<std::uint32_t, 32>{128, 128 + 3}));  // The padding's code is 128.
}

TEST(CpuPack, KeepsFloatWeightsAsTheyAreInVersionOne) {
  // Of channel 1 at position 3.
  for (const auto& [type, offset] : {std::pair{FloatType::kFloat32, (3 * 32 + 1) * 4},
                                     {FloatType::kFloat16, (3 * 32 + 1) * 2},
                                     {FloatType::kBFloat16, (32 + 1) * 4 + 2}}) {
    const QuantizedWeight weight = random_weight("w16a16", 33, 70, type);
    const Packed packed(weight, threads(2));
    EXPECT_EQ(packed.layout.slots * packed.layout.slot_size, 80);
    EXPECT_EQ(load_float(&packed.bytes[offset], type, 0),
              load_float(weight.codes.data(), type, 73));
    QuantizedWeight restored(weight.info);
    unpack(packed.view(), restored.buffers());
    EXPECT_EQ(restored, weight);
    EXPECT_TRUE(refuses([&] { plan_layout(weight.info, {}, DeviceFamily::kCuda); },
                        {kHasCuda ? "pack: a weight for cuda must be quantised, got w16a16"
                                  : "without NEEDLEFISH_BUILD_CUDA"}));
  }
}

TEST(CpuPack, AddsUnderThreePercentAtLlamaShapes) {
  for (const char* text : {"w4a16", "w4a16-zp", "w4a16-g32", "w4a16-g32-zp", "w4a16-g128-zp"}) {
    for (const auto& [n, k] : {std::pair<std::int64_t, std::int64_t>{1024, 4096}, {4096, 14336}}) {
      const Scheme scheme = Scheme::parse(text);
      const std::int64_t groups = scheme.group_size == 0 ? 1 : k / scheme.group_size;
      const std::int64_t bits =
          n * (4 * k + groups * (scheme.zero_points == ZeroPoints::kNone ? 16 : 16 + 4));
      const PackedLayout layout =
          plan_layout({scheme, ScaleType::kFloat16, n, k, groups}, {}, DeviceFamily::kCpu);
      EXPECT_LE(packed_bytes(layout), bits / 8 * 103 / 100) << text;
    }
  }
}

double bits_per_weight(const char* text) {
  constexpr std::int64_t kN = 1024;
  constexpr std::int64_t kK = 4096;
  const Scheme scheme = Scheme::parse(text);
  const WeightInfo info{scheme, fixed_scale_type(scheme).value_or(ScaleType::kFloat16), kN, kK,
                        kK / scheme.group_size};
  return 8.0 * static_cast<double>(packed_bytes(plan_layout(info, {}, DeviceFamily::kCpu))) /
         (kN * kK);
}

TEST(CpuPack, StoresEachWidthInItsOwnBits) {
  for (const auto& [scheme, bits] : {std::pair{"w2a16-g128", 2 + 16 / 128.0},
                                     {"w2a16-g16-zp", 2 + 18 / 16.0},
                                     {"w3a8-g128", 3 + 16 / 128.0},
                                     {"w5a16-g16-zp", 5 + 21 / 16.0},
                                     {"w5a8-g32-min", 6},
                                     {"w6a16-g128", 6 + 16 / 128.0},
                                     {"w2a16-g128-2of4", 2 + 16 / 128.0},
                                     {"w6a16-g128-2of4", 4 + 16 / 128.0},
                                     {"nf4", 4.25},
                                     {"wiq4a8-g32", 4.5}}) {
    EXPECT_LE(bits_per_weight(scheme), 1.05 * bits) << scheme;
  }
  // GGUF's bytes for 256 weights.
  for (const auto& [scheme, bytes] : {std::pair{"w2a16-g16-min-k4", 84},
                                      {"w3a16-g16-k8", 110},
                                      {"w4a16-g32-min-k8", 144},
                                      {"w5a16-g32-min-k8", 176},
                                      {"w6a16-g16-k8", 210},
                                      {"wiq4a16-g32-k8", 136}}) {
    EXPECT_LE(bits_per_weight(scheme), 1.05 * bytes / 32) << scheme;
  }
}

TEST(CpuEmbedding, GivesTheRowsOfDequantize) {
  std::vector<std::string> schemes = gguf_schemes("a8");
  schemes.insert(schemes.end(), {"w2a16-zp", "w5a16-g16-zp", "w8a16-g32", "nf4"});
  constexpr std::size_t kRowBytes = 512 * sizeof(float);
  const std::array<std::int64_t, 3> indices{34, 0, 17};
  for (const std::string& scheme : schemes) {
    const QuantizedWeight weight = random_weight(scheme, 35, 512);
    std::vector<std::byte> table(35 * kRowBytes);
    dequantize(weight.view(), FloatType::kFloat32, table);
    const Packed packed(weight);
    const GuardedBytes y(indices.size() * kRowBytes);
    run(EmbeddingCall{.weight = packed.view(),
                      .indices = indices,
                      .type = FloatType::kFloat32,
                      .y = y.data()},
        {});
    for (std::size_t i = 0; i < indices.size(); ++i) {
      EXPECT_TRUE(std::ranges::equal(y.bytes().subspan(i * kRowBytes, kRowBytes),
                                     std::span(table).subspan(indices[i] * kRowBytes, kRowBytes)))
          << scheme;
    }
  }
}

TEST(Pack, RefusesMismatchedArguments) {
  QuantizedWeight weight = random_weight("w4a16-g32", 4, 64);
  const Packed packed(weight);
  const Packed other(random_weight("w4a16-g16", 4, 64));
  const PackedLayout& layout = packed.layout;
  EXPECT_TRUE(refuses([&] { pack(weight.view(), other.layout, other.bytes); }, {"planned", "g16"}));
  EXPECT_TRUE(
      refuses([&] { pack(weight.view(), layout, other.bytes); }, {"pack: ", " bytes, got"}));
  EXPECT_TRUE(
      refuses([&] { pack(weight.view(), layout, other.bytes.subspan(4, packed.bytes.size())); },
              {"aligned to 16", "off by 4"}));
  EXPECT_TRUE(refuses([&] { unpack(other.view(), weight.buffers()); }, {"unpack: scales"}));
  weight.codes[70] = 16;
  EXPECT_TRUE(
      refuses([&] { pack(weight.view(), layout, packed.bytes); }, {"pack: codes", "row 1"}));
}

}  // namespace
}  // namespace needlefish
