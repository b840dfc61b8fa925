// Decoders turn a panel's codes into floats, for one vector of channels within one slot:
//
//   Decoder(block, slot, channel)
//   advance()        moves on to the next kWordPositions positions, and so must come first
//   steps(position)  value(code) - zero point at one of those: exact, but for a float zero point
//   prefetch()       asks for as many codes of the next block as advance() takes
//   scales()         what multiplies the slot's steps
//
// float_kernels.h describes `Isa` and its rules.
#pragma once

#include <cstdint>

#include "cpu/isa/groups.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// What every decoder does: it finds the slot's codes, and reads its group's scales and zero points.
// Neighbouring channels' codes lie kChannelBytes apart.
template <typename Isa, int kStoredBits, std::int64_t kChannelBytes>
class SlotReader {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr std::int64_t kPositionBytes = kPanelChannels * kStoredBits / 8;

  SlotReader(const PanelBlock& block, std::int64_t slot, std::int64_t channel)
      : block_(block),
        group_(block.slot_group[slot]),
        channel_(channel),
        next_(block.codes + slot * block.slot_size * kPositionBytes + channel * kChannelBytes),
        ahead_(block.codes + kPrefetchBytes +
               (slot * kPanelChannels + channel) * block.slot_size * kStoredBits / 8),
        scales_(load_floats(block.scales)) {}

  [[nodiscard]] Floats scales() const { return scales_; }

  void prefetch() {
    for (std::int64_t line = 0; line < kShareBytes; line += kCacheLine) {
      __builtin_prefetch(ahead_ + line);
    }
    ahead_ += kShareBytes;
  }

 protected:
  // The codes of the next kWordPositions positions.
  const std::byte* next_codes() {
    const std::byte* const codes = next_;
    next_ += kWordPositions * kPositionBytes;
    return codes;
  }

  Words next_words() {
    Words words;
    __builtin_memcpy(&words, next_codes(), sizeof words);
    return words;
  }

  [[nodiscard]] Floats zero_points() const {
    if (block_.zero_point_kind == ZeroPoints::kNone) return Isa::broadcast(block_.zero_code);
    if (block_.zero_point_kind == ZeroPoints::kFloat) return load_floats(block_.zero_points);
    return to_floats<Isa>(
        load_integer_zero_points<Isa, kStoredBits>(block_.zero_points, group_, channel_));
  }

 private:
  // Each vector of channels fetches its share of what comes next, so memory is busy throughout.
  static constexpr std::int64_t kShareBytes = sizeof(Words) / kWordBytes * kStoredBits;
  static constexpr std::int64_t kPrefetchBytes = kBlockPositions * kPositionBytes;

  [[nodiscard]] Floats load_floats(const std::byte* array) const {
    Floats values[1];
    load_group_floats<Isa>(array, block_.scale_type, group_, channel_, values);
    return values[0];
  }

  const PanelBlock& block_;
  std::int64_t group_;
  std::int64_t channel_;
  const std::byte* next_;
  const std::byte* ahead_;
  Floats scales_;
};

// Integers of up to 4 bits. An integer zero point costs nothing, and a float one a subtraction.
template <typename Isa, bool kFloatZeroPoints>
class Int4Decoder : public SlotReader<Isa, 4, kWordBytes> {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  Int4Decoder(const PanelBlock& block, std::int64_t slot, std::int64_t channel)
      : SlotReader<Isa, 4, kWordBytes>(block, slot, channel), zero_points_(this->zero_points()) {
    for (int nibble = 0; nibble < 4; ++nibble) {
      offsets_[nibble] = -kBase * unit(nibble) - (kFloatZeroPoints ? Floats{} : zero_points_);
    }
  }

  // Each half of a word becomes the low bits of the float 2^23, whose last bit is worth 1.
  void advance() {
    const Words words = this->next_words();
    halves_[0] = (words & 0xFFFFU) | kBaseBits;
    halves_[1] = (words >> 16) | kBaseBits;
  }

  // Masking leaves 2^23 + code * 16^nibble, and one multiply-add takes away the rest, exactly.
  [[nodiscard]] Floats steps(int position) const {
    const int nibble = position % 2 * 2 + position / 4;
    const Words masked = halves_[position / 2 % 2] & (kBaseBits | (0xFU << (4 * nibble)));
    const Floats integers = Isa::multiply_add(__builtin_bit_cast(Floats, masked),
                                              Isa::broadcast(unit(nibble)), offsets_[nibble]);
    return kFloatZeroPoints ? integers - zero_points_ : integers;
  }

 private:
  static constexpr float kBase = 0x1p23F;
  static constexpr std::uint32_t kBaseBits = __builtin_bit_cast(std::uint32_t, kBase);

  static constexpr float unit(int nibble) { return 1.0F / static_cast<float>(1 << (4 * nibble)); }

  Floats zero_points_;
  Floats offsets_[4];
  Words halves_[2] = {};
};

template <typename Isa>
class Fp4Decoder : public SlotReader<Isa, 4, kWordBytes> {
 public:
  using SlotReader<Isa, 4, kWordBytes>::SlotReader;

  void advance() { words_ = this->next_words(); }

  [[nodiscard]] typename Isa::Floats steps(int position) const {
    return Isa::widen_e2m1(words_ >> (position % 4 * 8 + position / 4 * 4));
  }

 private:
  typename Isa::Words words_ = {};
};

template <typename Isa>
class Int8Decoder : public SlotReader<Isa, 8, 1> {
 public:
  Int8Decoder(const PanelBlock& block, std::int64_t slot, std::int64_t channel)
      : SlotReader<Isa, 8, 1>(block, slot, channel), zero_points_(this->zero_points()) {}

  void advance() { codes_ = this->next_codes(); }

  [[nodiscard]] typename Isa::Floats steps(int position) const {
    return to_floats<Isa>(Isa::load_uint8(codes_ + position * kPanelChannels)) - zero_points_;
  }

 private:
  typename Isa::Floats zero_points_;
  const std::byte* codes_ = nullptr;
};

// Floats need no more than loading. kLoad takes a step's codes and a position among them.
template <typename Isa, int kStoredBits, std::int64_t kChannelBytes, auto kLoad>
class FloatDecoder : public SlotReader<Isa, kStoredBits, kChannelBytes> {
 public:
  using SlotReader<Isa, kStoredBits, kChannelBytes>::SlotReader;

  void advance() { codes_ = this->next_codes(); }

  [[nodiscard]] typename Isa::Floats steps(int position) const { return kLoad(codes_, position); }

  // `codes` are the panel's, from an even position.
  static typename Isa::Floats load(const std::byte* codes, int position, std::int64_t channel) {
    return kLoad(codes + channel * kChannelBytes, position);
  }

 private:
  const std::byte* codes_ = nullptr;
};

template <typename Isa>
struct FloatLoads {
  using Floats = typename Isa::Floats;

  static Floats fp8(const std::byte* codes, int position) {
    return Isa::load_e4m3(codes + position * kPanelChannels);
  }
  static Floats float16(const std::byte* codes, int position) {
    return Isa::load_float16(codes + position * kPanelChannels * 2);
  }
  static Floats float32(const std::byte* codes, int position) {
    Floats values;
    __builtin_memcpy(&values, codes + position * kPanelChannels * kWordBytes, sizeof values);
    return values;
  }
  static Floats bfloat16(const std::byte* codes, int position) {
    const auto pairs = __builtin_bit_cast(typename Isa::Words, float32(codes, position / 2));
    return __builtin_bit_cast(Floats, position % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000U);
  }
};

template <typename Isa>
using Fp8Decoder = FloatDecoder<Isa, 8, 1, FloatLoads<Isa>::fp8>;
template <typename Isa>
using Float16Decoder = FloatDecoder<Isa, 16, 2, FloatLoads<Isa>::float16>;
template <typename Isa>
using Bfloat16Decoder = FloatDecoder<Isa, 16, kWordBytes, FloatLoads<Isa>::bfloat16>;
template <typename Isa>
using Float32Decoder = FloatDecoder<Isa, 32, kWordBytes, FloatLoads<Isa>::float32>;

}  // namespace needlefish::cpu
