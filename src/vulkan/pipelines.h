// The shaders, and the pipelines that a device has compiled from them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <mutex>

#include "vulkan/driver.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {

// CMakeLists.txt says how each is compiled.
enum class Shader : std::uint8_t {
  kPrepare,
  kAddParts,
  kFewRows,
  kFewRowsInt8,
  kFewRowsDot,
  kTiled,
  kTiledInt8,
  kTiledDot,
  kMatrix,
};

struct Variant {
  Shader shader;
  std::array<std::uint32_t, shader::kConstants> constants{};

  friend auto operator<=>(const Variant&, const Variant&) = default;
};

class Pipelines {
 public:
  explicit Pipelines(const Device& device);

  // Compiles it on first use. Threads may call this side by side.
  VkPipeline get(const Variant& variant);

  Driver driver;
  Owned<VkDescriptorSetLayout> set_layout;
  Owned<VkPipelineLayout> layout;

 private:
  [[nodiscard]] Owned<VkPipeline> compile(const Variant& variant) const;

  std::mutex mutex_;
  std::map<Variant, Owned<VkPipeline>> compiled_;
};

}  // namespace needlefish::vulkan
