// A lane's view of a record in shared memory.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/pair.cuh"
#include "layout/record.h"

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
        metadata_{slab_codes + metadata_offset(kFormat, 0, lane_index())},
        record_{record},
        channel_(channel + lane_channel(lane_index())) {}

  NEEDLEFISH_DEVICE Words<kLoadBytes> codes(int step, int slab) const {
    if constexpr (is_direct(kFormat.code)) {
      return load_matrices(codes_.base +
                           direct_offset(kFormat, slab * kSlabChannels, step * kStepBytes));
    } else {
      return codes_.load<kLoadBytes>(codes_offset(kFormat, slab, step / load_steps(kFormat.code)));
    }
  }

  // The next two functions are for int4 codes under 8-bit x, which take 8 bytes a step. In the view
  // that this one returns, codes, scales and zero points count from `step`, which must start a
  // slot.
  NEEDLEFISH_DEVICE NativeView from_step(int step) const {
    NativeView view = *this;
    view.codes_ = codes_ + codes_offset(kFormat, 0, step / 2) + step % 2 * 8;
    view.channel_ += step * kFormat.slots / record_steps(kFormat) * kStripChannels;
    return view;
  }

  NEEDLEFISH_DEVICE Words<8> first_step_codes() const { return codes_.load<8>(0); }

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

 private:
  // For ldmatrix, lanes 8i to 8i + 7 point at the rows of fragment register i.
  NEEDLEFISH_DEVICE static u32 lane_offset(u32 lane) {
    if constexpr (!is_direct(kFormat.code)) return lane * kLoadBytes;
    return lane % 8 * direct_offset(kFormat, 2, 0) + lane / 8 % 2 * direct_offset(kFormat, 1, 0) +
           lane / 16 * direct_offset(kFormat, 0, 16);
  }

  template <Element kType>
  NEEDLEFISH_DEVICE Stored<kType> load_pair(int offset) const {
    constexpr int kBytes = bytes_of(kType);
    Stored<kType> stored{};
    if constexpr (kBytes > 0) {
      stored.bits = (record_ + channel_ * kBytes).template load<2 * kBytes>(offset);
    }
    return stored;
  }

  SharedBytes codes_;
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
