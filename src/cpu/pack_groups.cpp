#include "cpu/pack_groups.h"

#include <array>
#include <cstring>

#include "core/float_bits.h"
#include "core/scales.h"
#include "core/superblocks.h"

namespace needlefish::cpu {
namespace {

// A channel's place among a panel's small integers.
class SmallIntegers {
 public:
  SmallIntegers(int bits, std::int64_t lane)
      : row_bytes_(small_integer_row_bytes(bits)),
        offset_(lane % row_bytes_),
        shift_(lane < row_bytes_ ? 0 : 4),
        mask_(bits <= 4 ? 0xF : 0xFF) {}

  void write(std::byte* array, std::int64_t group, int value) const {
    array[group * row_bytes_ + offset_] |= static_cast<std::byte>(value << shift_);
  }
  [[nodiscard]] int read(const std::byte* array, std::int64_t group) const {
    return std::to_integer<int>(array[group * row_bytes_ + offset_] >> shift_) & mask_;
  }

 private:
  std::int64_t row_bytes_;
  std::int64_t offset_;
  int shift_;
  int mask_;
};

// Fixed sizes let each copy be one move.
void copy_element(void* target, const void* source, int size) {
  if (size == 1) {
    std::memcpy(target, source, 1);
  } else if (size == 2) {
    std::memcpy(target, source, 2);
  } else {
    std::memcpy(target, source, 4);
  }
}

// These four copy scales, float zero points or minimums, between a portable row and a panel.

void write_superblocks(const WeightInfo& info, const std::byte* row, std::int64_t lane,
                       std::byte* array) {
  const int bits = info.scheme.multiplier_bits;
  const int groups = superblock_groups(info.scheme);
  const SmallIntegers multipliers(bits, lane);
  std::array<float, kMostSuperblockGroups> memory{};
  const std::span products = std::span(memory).first(groups);
  for (std::int64_t first = 0; first < info.groups; first += groups) {
    load_scales(row, info.scale_type, first, products);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): The shared checks have found the factors.
    const Superblock block = factor_superblock(products, bits).value();
    store_float(array, FloatType::kFloat16, lane, block.factor);
    for (int group = 0; group < groups; ++group) {
      multipliers.write(array + kFactorRowBytes, group,
                        block.multipliers[group] - lowest_multiplier(bits));
    }
    array += superblock_bytes(info.scheme);
  }
}

void read_superblocks(const WeightInfo& info, const std::byte* array, std::int64_t lane,
                      std::byte* row) {
  const int bits = info.scheme.multiplier_bits;
  const int groups = superblock_groups(info.scheme);
  const SmallIntegers multipliers(bits, lane);
  for (std::int64_t first = 0; first < info.groups; first += groups) {
    Superblock block{.factor = load_float(array, FloatType::kFloat16, lane)};
    for (int group = 0; group < groups; ++group) {
      block.multipliers[group] = static_cast<std::int8_t>(
          multipliers.read(array + kFactorRowBytes, group) + lowest_multiplier(bits));
      store_scale(row, info.scale_type, first + group, block.product(group));
    }
    array += superblock_bytes(info.scheme);
  }
}

void write_floats(const WeightInfo& info, const std::byte* row, std::int64_t lane,
                  std::byte* array) {
  if (has_superblocks(info.scheme)) return write_superblocks(info, row, lane, array);
  const int size = size_of(info.scale_type);
  for (std::int64_t group = 0, groups = info.groups; group < groups; ++group) {
    copy_element(array + (group * kPanelChannels + lane) * size, row + group * size, size);
  }
}

void read_floats(const WeightInfo& info, const std::byte* array, std::int64_t lane,
                 std::byte* row) {
  if (has_superblocks(info.scheme)) return read_superblocks(info, array, lane, row);
  const int size = size_of(info.scale_type);
  for (std::int64_t group = 0, groups = info.groups; group < groups; ++group) {
    copy_element(row + group * size, array + (group * kPanelChannels + lane) * size, size);
  }
}

}  // namespace

void write_groups(const QuantizedView& weight, const Sections& sections, std::int64_t channel,
                  std::span<std::byte> packed) {
  const WeightInfo info = weight.info;
  std::byte* const panel = &packed[channel / kPanelChannels * sections.panel_size];
  const std::int64_t lane = channel % kPanelChannels;
  const std::int64_t first = channel * info.groups;
  const std::int64_t first_byte = first * size_of(info.scale_type);
  write_floats(info, &weight.scales[first_byte], lane, panel + sections.scales);
  if (has_float_zero_points(info.scheme)) {
    write_floats(info, &std::as_bytes(weight.zero_points)[first_byte], lane,
                 panel + sections.zero_points);
  } else if (info.scheme.zero_points == ZeroPoints::kInteger) {
    const SmallIntegers zero_points(code_bits(info.scheme.weight), lane);
    for (std::int64_t group = 0; group < info.groups; ++group) {
      zero_points.write(panel + sections.zero_points, group, weight.zero_points[first + group]);
    }
  }
}

void read_groups(const PackedView& packed, const Sections& sections, std::int64_t channel,
                 const QuantizedBuffers& weight, std::int64_t row) {
  const WeightInfo info = packed.layout.info;
  const std::byte* const panel = &packed.bytes[channel / kPanelChannels * sections.panel_size];
  const std::int64_t lane = channel % kPanelChannels;
  const std::int64_t first = row * info.groups;
  const std::int64_t first_byte = first * size_of(info.scale_type);
  read_floats(info, panel + sections.scales, lane, &weight.scales[first_byte]);
  if (has_float_zero_points(info.scheme)) {
    read_floats(info, panel + sections.zero_points, lane,
                &std::as_writable_bytes(weight.zero_points)[first_byte]);
  } else if (info.scheme.zero_points == ZeroPoints::kInteger) {
    const SmallIntegers zero_points(code_bits(info.scheme.weight), lane);
    for (std::int64_t group = 0; group < info.groups; ++group) {
      weight.zero_points[first + group] = zero_points.read(panel + sections.zero_points, group);
    }
  }
}

}  // namespace needlefish::cpu
