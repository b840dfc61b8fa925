// Moves a weight between its portable form and the layout of vulkan/packed_layout.h.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/parallel.h"
#include "core/scales.h"
#include "vulkan/backend.h"
#include "vulkan/packed_layout.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {
namespace {

constexpr std::int64_t kPanelChannels = shader::kPanelChannels;

// Where each part of a channel lies. Packing and unpacking differ only in which way they copy.
class Places {
 public:
  explicit Places(const PackedLayout& layout) : info_(layout.info), panel_(layout) {
    column_bits_.reserve(info_.k);
    for (std::int64_t column = 0; column < info_.k; ++column) {
      column_bits_.push_back(panel_.bit_of(
          0,
          column / panel_.group_columns * panel_.group_positions + column % panel_.group_columns));
    }
  }

  [[nodiscard]] const PanelLayout& panel() const { return panel_; }

  // The byte that holds the channel's entry in a row of a panel's section.
  [[nodiscard]] std::int64_t at(std::int64_t channel, std::int64_t section, std::int64_t row,
                                int size) const {
    return channel / kPanelChannels * panel_.panel_bytes + section +
           (row * kPanelChannels + channel % kPanelChannels) * size;
  }

  // Calls visit(index in the portable codes, byte of the packed weight, shift within that byte).
  void for_each_code(std::int64_t channel, const auto& visit) const {
    const std::int64_t first = at(channel, 0, 0, /*size=*/16);
    for (std::int64_t column = 0; column < info_.k; ++column) {
      const std::int64_t bit = column_bits_[column];
      visit(channel * info_.k + column, first + bit / 8, static_cast<int>(bit % 8));
    }
  }

  // Calls visit(index in the portable scales, slot), for each slot that starts within a group.
  void for_each_slot(std::int64_t channel, const auto& visit) const {
    for (std::int64_t slot = 0; slot < panel_.slots; ++slot) {
      const std::int64_t group = (slot << panel_.slot_shift) / panel_.group_positions;
      if (group < info_.groups) visit(channel * info_.groups + group, slot);
    }
  }

 private:
  WeightInfo info_;
  PanelLayout panel_;
  std::vector<std::int64_t> column_bits_;
};

// In this unit the largest scale is under 128, so that 255 times it fits in a float16.
float choose_unit(const QuantizedView& weight, std::int64_t channel) {
  const WeightInfo& info = weight.info;
  if (info.scheme == kUnquantized) return 1;
  float largest = 0;
  for (std::int64_t index = channel * info.groups; index < (channel + 1) * info.groups; ++index) {
    largest = std::max(largest, std::abs(load_scale(weight.scales.data(), info.scale_type, index)));
  }
  int exponent = 0;
  std::frexp(largest, &exponent);
  return std::ldexp(1.0F, std::max(exponent - 7, -126));
}

void pack_channel(const QuantizedView& weight, const Places& places, std::int64_t channel,
                  std::span<std::byte> packed) {
  const PanelLayout& panel = places.panel();
  const int size = size_of(weight.info.scale_type);
  places.for_each_code(channel, [&](std::int64_t index, std::int64_t byte, int shift) {
    if (panel.bits <= 8) {
      packed[byte] |= static_cast<std::byte>(weight.codes[index] << shift);
    } else {
      std::memcpy(&packed[byte], &weight.codes[index * size], size);
    }
  });
  places.for_each_slot(channel, [&](std::int64_t index, std::int64_t slot) {
    std::memcpy(&packed[places.at(channel, panel.scales_at, slot, size)],
                &weight.scales[index * size], size);
    if (weight.zero_points.empty()) return;
    packed[places.at(channel, panel.zero_points_at, slot, 1)] =
        std::byte{weight.zero_points[index]};
  });
  const float unit = choose_unit(weight, channel);
  std::memcpy(&packed[places.at(channel, panel.units_at, 0, sizeof unit)], &unit, sizeof unit);
}

void unpack_channel(const PackedView& view, const Places& places, std::int64_t channel,
                    const QuantizedBuffers& weight) {
  const PackedLayout& layout = view.layout;
  const PanelLayout& panel = places.panel();
  const int size = size_of(layout.info.scale_type);
  places.for_each_code(channel, [&](std::int64_t index, std::int64_t byte, int shift) {
    if (panel.bits <= 8) {
      weight.codes[index] = std::to_integer<int>(view.bytes[byte] >> shift) % (1 << panel.bits);
    } else {
      std::memcpy(&weight.codes[index * size], &view.bytes[byte], size);
    }
  });
  places.for_each_slot(channel, [&](std::int64_t index, std::int64_t slot) {
    std::memcpy(&weight.scales[index * size],
                &view.bytes[places.at(channel, panel.scales_at, slot, size)], size);
    if (weight.zero_points.empty()) return;
    weight.zero_points[index] = std::to_integer<std::uint8_t>(
        view.bytes[places.at(channel, panel.zero_points_at, slot, 1)]);
  });
  if (panel.slots == 0) store_scale(weight.scales.data(), layout.info.scale_type, channel, 1);
}

}  // namespace

void pack(const QuantizedView& weight, const PackedLayout& layout, std::span<std::byte> packed,
          const ParallelFor& parallel_for) {
  const Places places(layout);
  const PanelLayout& panel = places.panel();
  run_parallel(parallel_for, panel.panels, [&](std::int64_t begin, std::int64_t end) {
    std::ranges::fill(packed.subspan(begin * panel.panel_bytes, (end - begin) * panel.panel_bytes),
                      std::byte{0});
    const std::int64_t last = std::min(end * kPanelChannels, layout.info.n);
    for (std::int64_t channel = begin * kPanelChannels; channel < last; ++channel) {
      pack_channel(weight, places, channel, packed);
    }
  });
  std::ranges::copy(std::as_bytes(weight.input_scale), &packed[panel.input_grid_at]);
  std::ranges::copy(std::as_bytes(weight.input_zero_point),
                    &packed[panel.input_grid_at + sizeof(float)]);
}

void unpack(const PackedView& packed, const QuantizedBuffers& weight,
            const ParallelFor& parallel_for) {
  const Places places(packed.layout);
  run_parallel(parallel_for, packed.layout.info.n, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      unpack_channel(packed, places, channel, weight);
    }
  });
  const std::byte* const grid = &packed.bytes[places.panel().input_grid_at];
  const std::span scale = std::as_writable_bytes(weight.input_scale);
  const std::span zero_point = std::as_writable_bytes(weight.input_zero_point);
  std::copy_n(grid, scale.size(), scale.begin());
  std::copy_n(grid + sizeof(float), zero_point.size(), zero_point.begin());
}

}  // namespace needlefish::vulkan
