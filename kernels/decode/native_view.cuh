// A lane's view of a record in shared memory.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/squeezing.h"

namespace needlefish::kernels {

// The stored scales or zero points of a lane's two channels.
template <Element kType>
struct Stored {
  Words<larger(2 * bytes_of(kType), 2)> bits;

  NEEDLEFISH_DEVICE u32 byte(int channel) const { return bits.word[0] >> 8 * channel & 0xff; }

  NEEDLEFISH_DEVICE float get(int channel) const {
    if constexpr (kType == Element::kFloat32) {
      return __uint_as_float(bits.word[channel]);
    } else if constexpr (kType == Element::kFloat8E8M0) {
      return __uint_as_float(byte(channel) << 23);
    } else {
      return Pair<kType>{bits.word[0]}.get(channel);
    }
  }
};

// The scales and minimums of a lane's two channels, or one of the two levels that make them.
struct ScalesAndMinimums {
  float2 scales;
  float2 minimums;

  NEEDLEFISH_DEVICE friend ScalesAndMinimums operator*(ScalesAndMinimums a, ScalesAndMinimums b) {
    return {{a.scales.x * b.scales.x, a.scales.y * b.scales.y},
            {a.minimums.x * b.minimums.x, a.minimums.y * b.minimums.y}};
  }
};

// Multiplier i of those in a word. Bytes are signed, and nibbles are not.
template <RecordFormat kFormat>
NEEDLEFISH_DEVICE float multiplier_of(u32 word, int i) {
  if constexpr (kFormat.multiplier_bits == 8) return static_cast<signed char>(word >> 8 * i);
  // Q2_K has four of these in each step, which would be too many for the unit that converts.
  const float unit = 1.0f / (1 << 4 * i);
  return fmaf(__uint_as_float((word & 0xfu << 4 * i) | 0x4b000000), unit, -0x1p23f * unit);
}

// The codes that a lane loads together.
template <RecordFormat kFormat>
struct LoadedCodes {
  static constexpr int kStepWords = step_words(kFormat.code);

  Words<is_squeezed(kFormat) ? 4 * kFormat.squeezed_bits : kLoadBytes> bits;

  // The words of one step, with squeezed codes widened to nibbles or bytes.
  NEEDLEFISH_DEVICE Words<4 * kStepWords> of_step(int step) const {
    Words<4 * kStepWords> words;
#pragma unroll
    for (int i = 0; i < kStepWords; ++i) {
      const int wide = step % load_steps(kFormat) * kStepWords + i;
      if constexpr (is_squeezed(kFormat)) {
        words.word[i] = widen_word(kFormat, wide, [this](int stored) { return bits.word[stored]; });
      } else {
        words.word[i] = bits.word[wide];
      }
    }
    return words;
  }
};

// A lane holds this much sparsity metadata for one slab.
template <RecordFormat kFormat>
struct RecordMetadata {
  Words<kLaneMetadataBytes> bits;

  NEEDLEFISH_DEVICE auto of_step(int step) const {
    constexpr int kWordSteps = x_bytes(kFormat.code);
    if constexpr (kFormat.is_sparse) {
      return Metadata{bits.word[step / kWordSteps], step % kWordSteps};
    } else {
      return Dense{};
    }
  }
};

// This view reads a record of our own layout. In each function, `slab` counts from the view's slab.
template <RecordFormat kFormat>
class NativeView {
 public:
  // The offsets of scales and zero points count from `record`. It differs from `slab_codes` when a
  // stage holds only some slabs. `channel` is the slab's first, within the strip.
  NEEDLEFISH_DEVICE NativeView(SharedAddress slab_codes, SharedAddress record, u32 channel)
      : codes_{slab_codes + lane_offset(lane_index())},
        rests_{slab_codes + lane_index() * rest_bytes(kFormat)},
        metadata_{slab_codes + metadata_offset(kFormat, 0, lane_index())},
        record_{record},
        channel_(channel + lane_channel(lane_index())) {}

  NEEDLEFISH_DEVICE LoadedCodes<kFormat> codes(int step, int slab) const {
    if constexpr (is_direct(kFormat.code)) {
      return {load_matrices(codes_.base +
                            direct_offset(kFormat, slab * kSlabChannels, step * kStepBytes))};
    } else if constexpr (is_squeezed(kFormat)) {
      return load_run(step / load_steps(kFormat), slab);
    } else {
      return {codes_.load<kLoadBytes>(codes_offset(kFormat, slab, step / load_steps(kFormat)))};
    }
  }

  // The next two functions are for codes under 8-bit x, of which a load holds two steps. In the
  // view that this one returns, codes, scales and zero points count from `step`, which must start a
  // slot.
  NEEDLEFISH_DEVICE NativeView from_step(int step) const {
    NativeView view = *this;
    if constexpr (is_squeezed(kFormat)) {
      view.codes_ = codes_ + squeezed_offset(kFormat, 0, step / 2, 0, 0);
      view.rests_ = rests_ + squeezed_offset(kFormat, 0, step / 2, 0, 0);
    } else {
      view.codes_ = codes_ + codes_offset(kFormat, 0, step / 2) + step % 2 * 8;
    }
    view.channel_ += step * kFormat.slots / record_steps(kFormat) * kStripChannels;
    return view;
  }

  // The result holds the nibbles of any step as its step 0.
  NEEDLEFISH_DEVICE LoadedCodes<kFormat> one_step_codes(int step) const {
    if constexpr (is_squeezed(kFormat)) {
      LoadedCodes<kFormat> run = from_step(step).codes(0, 0);
      const Words<8> odd = run.of_step(1);
#pragma unroll
      for (int i = 0; i < 2; ++i) run.bits.word[i] = step % 2 == 0 ? run.bits.word[i] : odd.word[i];
      return run;
    } else {
      const auto [words] = from_step(step).codes_.template load<8>(0);
      return {words[0], words[1]};
    }
  }

  NEEDLEFISH_DEVICE RecordMetadata<kFormat> metadata(int slab) const {
    if constexpr (!kFormat.is_sparse) return {};
    return {metadata_.load<kLaneMetadataBytes>(codes_offset(kFormat, slab))};
  }

  NEEDLEFISH_DEVICE Stored<kFormat.scale> scales(int slot, int slab) const {
    return load_pair<kFormat.scale>(scale_offset(kFormat, slot, slab * kSlabChannels));
  }

  NEEDLEFISH_DEVICE Stored<kFormat.zero_point> zero_points(int slot, int slab) const {
    return load_pair<kFormat.zero_point>(zero_point_offset(kFormat, slot, slab * kSlabChannels));
  }

  // With two levels of scales, factors() and multipliers() replace scales() and zero_points().
  NEEDLEFISH_DEVICE ScalesAndMinimums factors(int slab) const {
    using Half = Pair<Element::kFloat16>;
    const auto [words] =
        load_channels<factor_bytes(kFormat)>(factor_offset(kFormat, slab * kSlabChannels));
    if constexpr (kFormat.has_minimums) {
      const Half even{words[0]};
      const Half odd{words[1]};
      return {{even.get(0), odd.get(0)}, {even.get(1), odd.get(1)}};
    } else {
      return {{Half{words[0]}.get(0), Half{words[0]}.get(1)}};
    }
  }

  NEEDLEFISH_DEVICE ScalesAndMinimums multipliers(int slot, int slab) const {
    const u32 word =
        load_channels<scale_bytes(kFormat)>(scale_offset(kFormat, slot, slab * kSlabChannels))
            .word[0];
    const auto get = [=](int i) { return multiplier_of<kFormat>(word, i); };
    if constexpr (kFormat.has_minimums) return {{get(0), get(2)}, {get(1), get(3)}};
    return {{get(0), get(1)}};
  }

 private:
  // For ldmatrix, lanes 8i to 8i + 7 point at the rows of fragment register i.
  NEEDLEFISH_DEVICE static u32 lane_offset(u32 lane) {
    if constexpr (is_squeezed(kFormat)) return lane * head_bytes(kFormat);
    if constexpr (!is_direct(kFormat.code)) return lane * kLoadBytes;
    return lane % 8 * direct_offset(kFormat, 2, 0) + lane / 8 % 2 * direct_offset(kFormat, 1, 0) +
           lane / 16 * direct_offset(kFormat, 0, 16);
  }

  NEEDLEFISH_DEVICE LoadedCodes<kFormat> load_run(int run, int slab) const {
    constexpr int kHeadWords = head_bytes(kFormat) / 4;
    const auto offset = [=](int stored) { return squeezed_offset(kFormat, slab, run, 0, stored); };
    LoadedCodes<kFormat> codes;
    const auto head = codes_.load<head_bytes(kFormat)>(offset(0));
    memcpy(codes.bits.word, &head, sizeof head);
    if constexpr (rest_bytes(kFormat) > 0) {
      const auto rest = rests_.load<rest_bytes(kFormat)>(offset(kHeadWords));
      memcpy(codes.bits.word + kHeadWords, &rest, sizeof rest);
    }
    return codes;
  }

  // Each of the lane's two channels has kBytes.
  template <int kBytes>
  NEEDLEFISH_DEVICE Words<2 * kBytes> load_channels(int offset) const {
    return (record_ + channel_ * kBytes).template load<2 * kBytes>(offset);
  }

  template <Element kType>
  NEEDLEFISH_DEVICE Stored<kType> load_pair(int offset) const {
    Stored<kType> stored{};
    if constexpr (kType != Element::kNone) stored.bits = load_channels<bytes_of(kType)>(offset);
    return stored;
  }

  SharedBytes codes_;
  SharedBytes rests_;  // The second parts of squeezed runs have a stride of their own.
  SharedBytes metadata_;
  SharedBytes record_;
  u32 channel_;  // This is the lane's even channel.
};

// The scales are normalised, so that the channel's largest is from 1 to 2.
template <Element kType>
NEEDLEFISH_DEVICE float2 normal_scales(Stored<kType> scales) {
  constexpr float kFactor = power_of_two(-top_scale_exponent(kType));
  return {scales.get(0) * kFactor, scales.get(1) * kFactor};
}

}  // namespace needlefish::kernels
