// The source of CUTLASS's row-major weights: int4 in two's complement, and the kept values of 2:4
// FP8. source.cuh describes each member.
#pragma once

#include "kernels/decode/native_view.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/foreign.cuh"

namespace needlefish::kernels {

// A RowsView is made and used as a NativeView is. A record is aligned to its rows, so the swizzle
// moves from step to step by exclusive or.
template <RecordFormat kFormat>
class RowsView {
 public:
  NEEDLEFISH_DEVICE RowsView(SharedAddress /*slab_codes*/, SharedAddress record, u32 channel)
      : record_(record), channel_(channel) {}

  // FP8 codes are a fragment already. For int4, half of word i has the codes of fragment register
  // i.
  NEEDLEFISH_DEVICE Words<16> codes(int step, int slab) const {
    const u32 lane = lane_index();
    const int slab_offset = slab * kSlabChannels * kRowsBoxBytes;
    if constexpr (is_direct(kFormat.code)) {
      return load_matrices((address(lane % 16, lane / 16 * 16) ^ step * kStepBytes) + slab_offset);
    }
    const SharedBytes own{address(foreign_lane_channel(kFormat, lane), lane % 4 / 2 * 4) ^
                          step * kStepBytes / 2};
    Words<16> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = register_channel(i) * lane_channel_gap(kFormat);
      words.word[i] = own.load<4>(slab_offset + row * kRowsBoxBytes + i / 2 * 8).word[0];
    }
    return words;
  }

  // A channel's quads are in order, and lanes share them out as metadata_place() has it.
  NEEDLEFISH_DEVICE RecordMetadata<kFormat> metadata(int slab) const {
    if constexpr (!kFormat.is_sparse) return {};
    const u32 lane = lane_index();
    const u32 channel = channel_ + transposed_channel(lane_channel(lane) + lane % 2);
    const SharedBytes own{record_ + channel * kTokenMetadataBytes + lane % 4 / 2 * 4};
    const int first =
        box_of(kFormat, Plane::kMetadata).offset + slab * kSlabChannels * kTokenMetadataBytes;
    return {{with_valid_metadata(own.load<4>(first).word[0]),
             with_valid_metadata(own.load<4>(first + 8).word[0])}};
  }

 private:
  NEEDLEFISH_DEVICE SharedAddress address(u32 row, u32 byte) const {
    return record_ + channel_ * kRowsBoxBytes + swizzled_offset<kRowsBoxBytes>(row, byte);
  }

  SharedAddress record_;
  u32 channel_;  // This is the slab's first channel.
};

template <Operands kOperands>
class RowsDecoder {
  static constexpr RecordFormat kFormat = kOperands.format;

 public:
  NEEDLEFISH_DEVICE static float unit(int /*channel*/) {
    constexpr float kUnit = power_of_two(-product_exponent(kOperands.x)) / widening_factor(kFormat);
    return kUnit;
  }

  NEEDLEFISH_DEVICE void start(const LinearArguments& /*args*/, int /*channel*/, int /*expert*/) {}

  NEEDLEFISH_DEVICE void load(const RowsView<kFormat>& view, int step, int slab = 0) {
    words_ = view.codes(step, slab);
  }

  // Each byte of the lane's half gives its low nibble and then its high one, as high nibbles.
  NEEDLEFISH_DEVICE Fragment decode(int /*step*/) const {
    const u32 selector = lane_index() % 2 == 0 ? 0x5140 : 0x7362;
    Fragment fragment = words_;
#pragma unroll
    for (u32& word : fragment.word) {
      if constexpr (!is_direct(kFormat.code))
        word = permute_bytes(word << 4, word, selector) & 0xf0f0f0f0;
    }
    return fragment;
  }

  NEEDLEFISH_DEVICE float2 accumulator_scales() const { return {1, 1}; }

 private:
  Words<16> words_;
};

template <Operands kOperands>
class RowsSource : public ForeignSource<kOperands.format> {
  static constexpr RecordFormat kFormat = kOperands.format;

 public:
  static constexpr int kStepOffset = kStepBytes;

  using View = RowsView<kFormat>;
  template <Scaling>
  using Decoder = RowsDecoder<kOperands>;

  NEEDLEFISH_DEVICE static MatrixDescriptor descriptor(SharedAddress record) {
    return MatrixDescriptor::of_box(record, kRowsBoxBytes);
  }

  NEEDLEFISH_DEVICE static float2 load_channel_scales(const LinearArguments& args, int channel,
                                                      int /*expert*/) {
    const auto load = [&](int own) {
      return RowsSource::float_scale(args,
                                     transposes_output(kFormat) ? transposed_channel(own) : own);
    };
    return {load(channel), load(channel + 1)};
  }

  NEEDLEFISH_DEVICE static float2 channel_scales(float2 loaded) { return loaded; }

  // The dense product rounds in CUTLASS's order, so that it gives CUTLASS's bits.
  NEEDLEFISH_DEVICE static float scale_and_add(float sum, float channel_scale, float token_scale,
                                               float bias) {
    if constexpr (kFormat.is_sparse) return fmaf(sum * channel_scale, token_scale, bias);
    return __fadd_rn(__fmul_rn(sum * token_scale, channel_scale), bias);
  }
};

}  // namespace needlefish::kernels
