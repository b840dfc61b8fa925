// Turns a panel's 4-bit codes into floats. micro_kernels.h describes `Isa` and its rules.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// Decodes one vector of channels within one slot.
template <typename Isa>
class Int4Decoder {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  Int4Decoder(const PanelBlock& block, std::int64_t slot, std::int64_t channel) {
    const std::int64_t group = block.slot_group[slot];
    codes_ =
        block.codes + slot * block.slot_size * kPositionBytes + channel * sizeof(std::uint32_t);
    scales_ = load_scales(block, group * kPanelChannels + channel);
    const Floats zero_points = load_zero_points(block, group, channel);
    for (int nibble = 0; nibble < 4; ++nibble)
      offsets_[nibble] = -kBase * unit(nibble) - zero_points;
  }

  // Loads the next kWordPositions positions. Each half of a word becomes the low bits of the float
  // 2^23, whose last bit is worth 1.
  void advance() {
    Words words;
    __builtin_memcpy(&words, codes_, sizeof words);
    __builtin_prefetch(codes_ + kPrefetchBytes);
    codes_ += kWordPositions * kPositionBytes;
    halves_[0] = (words & 0xFFFFU) | kBaseBits;
    halves_[1] = (words >> 16) | kBaseBits;
  }

  // code - zero point at one of those positions, exactly. Masking leaves 2^23 + code * 16^nibble,
  // and one multiply-add takes away all but the difference.
  [[nodiscard]] Floats steps(int position) const {
    const int nibble = position % 2 * 2 + position / 4;
    const Words masked = halves_[position / 2 % 2] & (kBaseBits | (0xFU << (4 * nibble)));
    return Isa::multiply_add(__builtin_bit_cast(Floats, masked), Isa::broadcast(unit(nibble)),
                             offsets_[nibble]);
  }

  [[nodiscard]] Floats scales() const { return scales_; }

 private:
  static constexpr std::int64_t kPrefetchBytes = kBlockPositions * kPositionBytes;
  static constexpr float kBase = 0x1p23F;
  static constexpr std::uint32_t kBaseBits = __builtin_bit_cast(std::uint32_t, kBase);
  static constexpr float kMiddleCode = middle_code(WeightElement::kInt4);

  static constexpr float unit(int nibble) { return 1.0F / static_cast<float>(1 << (4 * nibble)); }

  static Floats load_scales(const PanelBlock& block, std::int64_t index) {
    if (block.scale_type == ScaleType::kFloat32) {
      Floats scales;
      __builtin_memcpy(&scales, block.scales + 4 * index, sizeof scales);
      return scales;
    }
    const std::byte* const halves = block.scales + 2 * index;
    if (block.scale_type == ScaleType::kFloat16) return Isa::load_float16(halves);
    return __builtin_bit_cast(Floats, Isa::load_uint16(halves) << 16);
  }

  static Floats load_zero_points(const PanelBlock& block, std::int64_t group,
                                 std::int64_t channel) {
    if (block.zero_points == nullptr) return Isa::broadcast(kMiddleCode);
    const Words pairs =
        Isa::load_uint8(block.zero_points + group * kZeroPointBytes + channel % kZeroPointBytes);
    const Words nibbles = channel < kZeroPointBytes ? pairs & 0xFU : pairs >> 4;
    return __builtin_bit_cast(Floats, nibbles | kBaseBits) - kBase;
  }

  const std::byte* codes_;
  Floats scales_;
  Floats offsets_[4];
  Words halves_[2] = {};
};

}  // namespace needlefish::cpu
