// A layer as the back end sees it: the public call, and what only the delegate and tests ask for.
#pragma once

#include <cstdint>
#include <optional>

#include "needlefish/vulkan.h"
#include "vulkan/tiling.h"

namespace needlefish::vulkan {

// The int8 quantisers of an exported program. They follow edge/linear.h.
struct Pt2eOptions {
  std::optional<FloatType> x_type;  // Without one, x is int8 already, and needs `grids`.
  BufferRange grids;  // [rows] of shader::Grid. Without them, each row's own range decides.
  std::optional<OutputScale> output_scale;
  bool returns_codes = false;
  // One word, which an output_scale needs. It is set to 1 if a result is NaN, and never cleared.
  BufferRange status;
};

struct Call : LinearCall {
  std::optional<Pt2eOptions> pt2e{};
  std::optional<Tiling> tiling{};  // In place of the back end's own choice.

  // These are the types of shaders/interface.h.
  [[nodiscard]] std::uint32_t x_type() const;
  [[nodiscard]] std::uint32_t y_type() const;

  [[nodiscard]] std::int64_t x_row_bytes() const;
  [[nodiscard]] std::int64_t y_row_bytes() const;
  [[nodiscard]] std::int64_t residual_row_bytes() const;
};

constexpr bool is_given(const BufferRange& range) { return range.buffer != VK_NULL_HANDLE; }

// Checks all but the buffers.
void check_options(const Call& call);
void check_buffers(const Call& call, std::int64_t scratch_bytes, const DeviceTraits& device);

}  // namespace needlefish::vulkan
