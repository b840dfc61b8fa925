#include "vulkan/call.h"

#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "core/errors.h"
#include "core/integers.h"
#include "layout/token_scale.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {
namespace {

static_assert(static_cast<int>(FloatType::kFloat32) == shader::kFloat32 &&
              static_cast<int>(FloatType::kFloat16) == shader::kFloat16 &&
              static_cast<int>(FloatType::kBFloat16) == shader::kBFloat16);

int element_size(std::uint32_t type) {
  return type == shader::kInt8 ? 1 : size_of(static_cast<FloatType>(type));
}

struct Operand {
  std::string_view name;
  BufferRange range;
  std::int64_t bytes;
  bool is_needed;
  bool is_written = false;

  [[nodiscard]] bool is_used() const { return is_given(range) && bytes > 0; }
};

void check_operand(const Operand& operand, const DeviceTraits& device) {
  const auto& [name, range, bytes, is_needed, is_written] = operand;
  require(is_given(range) || !is_needed, "linear: ", name, " must have a buffer, got a null one");
  if (!operand.is_used()) return;
  const std::int64_t words = divide_up(bytes, 4);
  require(std::cmp_greater_equal(range.size / 4, words) && range.size != VK_WHOLE_SIZE,
          "linear: ", name, " must have a size of at least ", 4 * words, " bytes, got ",
          range.size);
  require(range.offset % device.offset_alignment == 0, "linear: the offset of ", name,
          " must be a multiple of ", device.offset_alignment, ", got ", range.offset);
}

bool overlap(const Operand& a, const Operand& b) {
  return a.is_used() && b.is_used() && a.range.buffer == b.range.buffer &&
         a.range.offset < b.range.offset + b.bytes && b.range.offset < a.range.offset + a.bytes;
}

void check_pt2e(const Pt2eOptions& options, const Scheme& scheme) {
  require(scheme.activation_zero_points,
          "linear: zero points of x need a scheme that ends in -azp, got ", scheme);
  require(options.output_scale || !options.returns_codes,
          "linear: an int8 y needs a scale, got none");
  if (!options.output_scale) return;
  const auto [scale, zero_point] = *options.output_scale;
  require(std::isfinite(scale) && scale >= layout::kLeastTokenScale,
          "linear: the scale of y must be finite and at least 2^-126, got ", scale);
  require(zero_point == static_cast<std::int8_t>(zero_point),
          "linear: the zero point of y must be from -128 to 127, got ", zero_point);
}

}  // namespace

std::uint32_t Call::x_type() const {
  if (!pt2e) return static_cast<std::uint32_t>(type);
  return pt2e->x_type ? static_cast<std::uint32_t>(*pt2e->x_type) : shader::kInt8;
}

std::uint32_t Call::y_type() const {
  return pt2e && pt2e->returns_codes ? shader::kInt8 : static_cast<std::uint32_t>(type);
}

std::int64_t Call::x_row_bytes() const { return layout.info.k * element_size(x_type()); }

std::int64_t Call::y_row_bytes() const {
  return output_columns(layout.info.n, activation) * element_size(y_type());
}

std::int64_t Call::residual_row_bytes() const {
  return output_columns(layout.info.n, activation) * size_of(type);
}

void check_options(const Call& call) {
  const WeightInfo& info = call.layout.info;
  require(call.layout.family == DeviceFamily::kVulkan,
          "linear: the weight must be packed for vulkan, got one packed for ", call.layout.family);
  needlefish::packed_bytes(call.layout);  // It refuses a layout that was not planned.
  require(call.type <= FloatType::kBFloat16,
          "linear: the type must be a FloatType, got the number ", static_cast<int>(call.type));
  require(call.rows >= 0 && call.rows <= kMaxRows, "linear: x must have from 0 to ", kMaxRows,
          " rows, got ", call.rows);
  require(!is_gated(call.activation) || info.n % 2 == 0,
          "linear: a gated activation needs an even N, got ", info.n);
  const float epsilon = call.norm ? call.norm->epsilon : 0;
  require(std::isfinite(epsilon) && epsilon >= 0,
          "linear: the norm's epsilon must be finite and not negative, got ", epsilon);
  if (call.pt2e) check_pt2e(*call.pt2e, info.scheme);
}

void check_buffers(const Call& call, std::int64_t scratch_bytes, const DeviceTraits& device) {
  const WeightInfo& info = call.layout.info;
  const Pt2eOptions pt2e = call.pt2e.value_or(Pt2eOptions{.x_type = call.type});
  require(pt2e.x_type || is_given(pt2e.grids), "linear: an int8 x needs scales, got none");
  const auto weight_bytes = static_cast<std::int64_t>(needlefish::packed_bytes(call.layout));
  const std::array<Operand, 9> operands{{
      {"x", call.x, call.rows * call.x_row_bytes(), true},
      {"the weight", call.weight, weight_bytes, true},
      {"y", call.y, call.rows * call.y_row_bytes(), true, true},
      {"the scratch memory", call.scratch, scratch_bytes, scratch_bytes > 0, true},
      {"the bias", call.bias, info.n * size_of(call.type), false},
      {"the norm's weight", call.norm.value_or(RmsNorm{}).weight, info.k * size_of(call.type),
       call.norm.has_value()},
      {"the residual", call.residual, call.rows * call.residual_row_bytes(), false},
      {"the scales of x", pt2e.grids, call.rows * std::int64_t{sizeof(shader::Grid)}, false},
      {"the status", pt2e.status, 4, pt2e.output_scale.has_value(), true},
  }};
  for (const Operand& operand : operands) check_operand(operand, device);
  for (const Operand& written : operands) {
    for (const Operand& other : operands) {
      require(!written.is_written || &other == &written || !overlap(written, other),
              "linear: ", written.name, " must overlap no other operand, got one that overlaps ",
              other.name);
    }
  }
}

}  // namespace needlefish::vulkan
