// Decoders turn a panel's codes into floats, for one vector of channels within one slot:
//
//   Decoder(block, slot, channel)
//   advance()        moves on to the next kWordPositions positions, and so must come first
//   steps(position)  value(code) - zero point at one of those: exact, but for a float zero point.
//                    With a minimum, it is the whole weight.
//   prefetch()       asks for as many codes of the next block as advance() takes
//   scales()         what multiplies the slot's steps
//
// float_kernels.h describes `Isa` and its rules.
#pragma once

#include <cstdint>

#include "cpu/isa/groups.h"
#include "cpu/isa/inline.h"
#include "cpu/isa/quads.h"
#include "cpu/panel.h"

namespace needlefish::cpu {

// What every decoder does: it finds the slot's codes, and reads its group's scales and zero points.
// Neighbouring channels' codes lie kChannelBytes apart. They have `bits`, up to kMostBits.
template <typename Isa, int kMostBits, std::int64_t kChannelBytes>
class SlotReader {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr std::int64_t kPositionBytes = kPanelChannels * kMostBits / 8;

  NEEDLEFISH_KERNEL_INLINE SlotReader(const PanelBlock& block, std::int64_t slot,
                                      std::int64_t channel, int bits = kMostBits)
      : block_(block),
        group_(block.slot_group[slot]),
        channel_(channel),
        bits_(bits),
        next_(block.codes + slot * block.slot_size * kPositionBytes + channel * kChannelBytes),
        ahead_(block.codes + (kBlockPositions * kPanelChannels +
                              (slot * kPanelChannels + channel) * block.slot_size) /
                                 8 * bits),
        scales_(load_floats(block.scales)) {}

  [[nodiscard]] Floats scales() const { return scales_; }

  // Each vector of channels fetches its share of what comes next, so memory is busy throughout.
  void prefetch() {
    for (std::int64_t line = 0; line < kLanes * kMostBits; line += kCacheLine) {
      __builtin_prefetch(ahead_ + line);
    }
    ahead_ += kLanes * bits_;
  }

 protected:
  // The codes of the next kWordPositions positions, if they have kMostBits.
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

  [[nodiscard]] NEEDLEFISH_KERNEL_INLINE Floats integer_zero_points() const {
    if (block_.zero_point_kind == ZeroPoints::kNone) return Isa::broadcast(block_.zero_code);
    return to_floats<Isa>(
        load_small_integers<Isa, kMostBits>(block_.zero_points, group_, channel_));
  }

  // What takes a code to its steps: code * factors + terms.
  struct Line {
    Floats factors;
    Floats terms;
  };

  // For float zero points, or for minimums. Those are added after the scales, which leaves no more
  // scaling to do.
  NEEDLEFISH_KERNEL_INLINE Line take_line() {
    const Floats ones = Isa::broadcast(1);
    const Floats stored = load_floats(block_.zero_points);
    if (block_.zero_point_kind == ZeroPoints::kFloat) return {ones, -stored};
    const Line line{scales_, stored};
    scales_ = ones;
    return line;
  }

 private:
  static constexpr std::int64_t kLanes = sizeof(Words) / kWordBytes;

  [[nodiscard]] NEEDLEFISH_KERNEL_INLINE Floats load_floats(const std::byte* array) const {
    Floats values[1][1];
    load_groups<Isa>(block_, {array}, group_, channel_, values);
    return values[0][0];
  }

  const PanelBlock& block_;
  std::int64_t group_;
  std::int64_t channel_;
  int bits_;
  const std::byte* next_;
  const std::byte* ahead_;
  Floats scales_;
};

// Integers in rows of words. kMostBits is 4 for nibbles, 3 for narrower codes and 8 for wider ones.
// An integer zero point costs nothing, and a float one or a minimum costs a multiply-add.
template <typename Isa, int kMostBits, bool kFloatZeroPoints>
class IntegerDecoder : public SlotReader<Isa, kMostBits, kWordBytes> {
  using Reader = SlotReader<Isa, kMostBits, kWordBytes>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

 public:
  NEEDLEFISH_KERNEL_INLINE IntegerDecoder(const PanelBlock& block, std::int64_t slot,
                                          std::int64_t channel)
      : Reader(block, slot, channel, bits_of(block)),
        codes_(block.codes + channel * kWordBytes),
        window_bits_(kWindowQuads * bits_of(block)),
        next_bit_(static_cast<std::uint64_t>(slot * block.slot_size) / kQuadPositions *
                  bits_of(block)) {
    Floats zero_points{};
    if constexpr (kFloatZeroPoints) {
      line_ = this->take_line();
    } else {
      zero_points = this->integer_zero_points();
    }
#pragma GCC unroll 4
    for (int field = 0; field < kFields; ++field) {
      // The float 2^(23 - shift) has the field's lowest bit worth 1.
      const int shift = field % 2 * 8 + field / 2 * bits_of(block);
      const auto base = static_cast<std::uint32_t>(127 + 23 - shift) << 23;
      masks_[field] = Words{} + (base | ((1U << bits_of(block)) - 1) << shift);
      offsets_[field] = __builtin_bit_cast(Floats, Words{} + base);
      if constexpr (!kFloatZeroPoints) offsets_[field] += zero_points;
    }
  }

  // Each half of a word becomes the low bits of a float, under an exponent of all ones.
  void advance() {
    constexpr std::uint32_t kExponent = 0x7F800000;
#pragma GCC unroll 2
    for (int window = 0; window < kWindows; ++window) {
      const Words words = next_window();
      halves_[window][0] = words | kExponent;
      halves_[window][1] = (words >> 16) | kExponent;
    }
  }

  // One mask picks both a code and its exponent, which leaves a power of two plus the code.
  [[nodiscard]] Floats steps(int position) const {
    const auto quad = static_cast<int>(position / kQuadPositions);
    const int field = quad % kWindowQuads * 2 + position % 2;
    const Words masked = halves_[quad / kWindowQuads][position / 2 % 2] & masks_[field];
    const Floats integers = __builtin_bit_cast(Floats, masked) - offsets_[field];
    return kFloatZeroPoints ? Isa::multiply_add(integers, line_.factors, line_.terms) : integers;
  }

 private:
  static constexpr int kWindowQuads = 8 / kMostBits;
  static constexpr int kWindows = 2 / kWindowQuads;  // In a step.
  static constexpr int kFields = 2 * kWindowQuads;   // The codes in half of a word.

  static int bits_of(const PanelBlock& block) { return kMostBits == 4 ? 4 : block.code_bits; }

  Words next_window() {
    if constexpr (kMostBits == 4) return this->next_words();
    const Words words = load_window<Isa>(codes_, next_bit_, window_bits_);
    next_bit_ += window_bits_;
    return words;
  }

  const std::byte* codes_;
  int window_bits_;
  std::uint64_t next_bit_;
  typename Reader::Line line_{};
  Words masks_[kFields];
  Floats offsets_[kFields];
  Words halves_[kWindows][2] = {};
};

// Codes of 4 bits that index the block's table. Some sets have a faster way for FP4's.
template <typename Isa, bool kIsFp4 = false>
class TableDecoder : public SlotReader<Isa, 4, kWordBytes> {
 public:
  NEEDLEFISH_KERNEL_INLINE TableDecoder(const PanelBlock& block, std::int64_t slot,
                                        std::int64_t channel)
      : SlotReader<Isa, 4, kWordBytes>(block, slot, channel), values_(block.values) {}

  void advance() { words_ = this->next_words(); }

  [[nodiscard]] typename Isa::Floats steps(int position) const {
    const typename Isa::Words codes = words_ >> (position % 4 * 8 + position / 4 * 4);
    if constexpr (kIsFp4) return Isa::widen_e2m1(codes);
    return Isa::look_up(values_, codes);
  }

 private:
  const float* values_;
  typename Isa::Words words_ = {};
};

template <typename Isa>
using Fp4Decoder =
    TableDecoder<Isa, requires(typename Isa::Words codes) { Isa::widen_e2m1(codes); }>;

template <typename Isa, bool kFloatZeroPoints>
class Int8Decoder : public SlotReader<Isa, 8, 1> {
  using Reader = SlotReader<Isa, 8, 1>;
  using Floats = typename Isa::Floats;

 public:
  NEEDLEFISH_KERNEL_INLINE Int8Decoder(const PanelBlock& block, std::int64_t slot,
                                       std::int64_t channel)
      : Reader(block, slot, channel) {
    if constexpr (kFloatZeroPoints) {
      line_ = this->take_line();
    } else {
      line_.terms = -this->integer_zero_points();
    }
  }

  void advance() { codes_ = this->next_codes(); }

  [[nodiscard]] Floats steps(int position) const {
    const Floats codes = to_floats<Isa>(Isa::load_uint8(codes_ + position * kPanelChannels));
    return kFloatZeroPoints ? Isa::multiply_add(codes, line_.factors, line_.terms)
                            : codes + line_.terms;
  }

 private:
  typename Reader::Line line_{};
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
