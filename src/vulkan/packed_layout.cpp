#include "vulkan/packed_layout.h"

#include <bit>

#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "vulkan/backend.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {
namespace {

constexpr std::int64_t kChannels = shader::kPanelChannels;
constexpr std::int64_t kWordBits = 32;
constexpr std::int64_t kVectorBits = 128;

// It names the fields that may be set, so a feature that schemes gain later is refused.
bool is_supported(const Scheme& scheme) {
  const Scheme integers{
      .weight = scheme.weight == WeightElement::kInt4 ? WeightElement::kInt4 : WeightElement::kInt8,
      .activation =
          quantizes_activations(scheme) ? ActivationElement::kInt8 : ActivationElement::kFloat,
      .group_size = scheme.group_size,
      .zero_points =
          scheme.zero_points == ZeroPoints::kNone ? ZeroPoints::kNone : ZeroPoints::kInteger,
      .per_tensor = scheme.per_tensor,
      .block_rows = scheme.block_rows,
      .static_activations = scheme.static_activations,
      .activation_zero_points = scheme.activation_zero_points};
  return scheme == integers || scheme == kUnquantized;
}

}  // namespace

void check_supported(std::string_view operation, const WeightInfo& info) {
  require(is_supported(info.scheme), operation,
          ": a scheme for vulkan must be w16a16, or w<4|8>a<16|8> with no options but -g, -t, -b, "
          "-zp, -as and -azp, got ",
          info.scheme);
  require(!info.has_group_index, operation,
          ": a weight for vulkan must have its groups in order, got a group_index");
  require(info.channel_scales == ChannelScales::kNone, operation,
          ": a weight for vulkan must have one level of scales, got channel_scales");
}

PanelLayout::PanelLayout(const PackedLayout& layout) {
  const WeightInfo& info = layout.info;
  const bool is_float = info.scheme == kUnquantized;
  const bool has_groups = info.groups > 1;
  bits = is_float ? 8 * size_of(info.scale_type) : code_bits(info.scheme.weight);
  lanes = quantizes_activations(info.scheme) ? 4 : 2;
  group_columns = has_groups ? info.scheme.group_size : info.k;
  group_positions =
      has_groups ? divide_up(group_columns, layout.slot_size) * layout.slot_size : info.k;
  runs =
      divide_up(info.k + (info.groups - 1) * (group_positions - group_columns), shader::kRunInputs);
  slots = has_groups ? divide_up(runs * shader::kRunInputs, layout.slot_size) : is_float ? 0 : 1;
  slot_shift = has_groups ? std::countr_zero(static_cast<std::uint32_t>(layout.slot_size)) : 31;
  panels = divide_up(info.n, kChannels);

  scales_at = runs * shader::kRunInputs * kChannels * bits / 8;
  zero_points_at = scales_at + slots * kChannels * size_of(info.scale_type);
  units_at = zero_points_at + slots * kChannels * zero_point_size(info);
  input_grid_at = units_at + kChannels * std::int64_t{sizeof(float)};
  panel_bytes = divide_up(input_grid_at + 8, kBindingAlignment) * kBindingAlignment;
}

std::int64_t PanelLayout::bit_of(std::int64_t channel, std::int64_t position) const {
  const std::int64_t in_order = position * bits;
  const std::int64_t code = in_order % kWordBits / bits;  // Among those of its word.
  return (in_order / kVectorBits * kChannels + channel) * kVectorBits +
         in_order % kVectorBits / kWordBits * kWordBits + code % lanes * (kWordBits / lanes) +
         code / lanes * bits;
}

std::size_t packed_bytes(const PackedLayout& layout) {
  const PanelLayout panel(layout);
  return panel.panels * panel.panel_bytes;
}

}  // namespace needlefish::vulkan
