// Turns Marlin's tiles into A fragments, rounded as its own kernels round them:
// (value - zero point) * scale, to x's type or, in QQQ, to int8.
//
// No packing has moved these scales to the top of their range, so codes cannot stay subnormal as
// in Decoder16. They are centred first, which takes 13 instructions for eight weights, and not 9.
#pragma once

#include "kernels/decode/codecs.cuh"
#include "kernels/sources/marlin_view.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

template <Operands kOperands>
class MarlinDecoder {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kIsQqq = kOperands.x == Element::kInt8;
  static constexpr bool kHasScales = kFormat.scale != Element::kNone;
  static constexpr bool kLooksUp = looks_up_groups(kFormat);
  static constexpr int kBits = bits_of(kFormat.code);
  // This and the next constant count rows of Marlin's tiles.
  static constexpr int kStepRows = kIsQqq ? 2 : 1;
  static constexpr int kSlotRows = box_of(kFormat, Plane::kCodes).rows / larger(kFormat.slots, 1);
  // NVRTC 12.6 needs the braces, here and below.
  static constexpr Element kType = kIsQqq ? Element::kFloat16 : Element{kOperands.x};
  using X = Pair<kType>;
  // A native word has its channels where Marlin's has its pairs of inputs, and the reverse.
  using Codes = Codec<kIsQqq ? Code::kInt4 : Code{kFormat.code}, kType>;

  // fp16 has no power of two that lifts a subnormal far enough, so integers are added to 1024.
  static constexpr u32 kBase = X::kIsHalf && Codes::kIsInteger ? 0x64006400 : 0;
  static constexpr int kLift = kBase != 0 ? 0 : smaller(X::kBias, -Codes::kExponent);
  // Lifted codes have this exponent.
  static constexpr int kExponent = kBase != 0 ? 0 : Codes::kExponent + kLift;

 public:
  NEEDLEFISH_DEVICE static float unit(int /*channel*/) {
    constexpr float kUnit = power_of_two(-kExponent);
    return kUnit;
  }

  NEEDLEFISH_DEVICE void start(const LinearArguments& args, int channel, int /*expert*/) {
    // The added zero is opaque, as in SlotParameters.
    base_ = kBase + (static_cast<u32>(channel) >> 31);
    weight_ = &args.foreign;
    strip_ = channel / kStripChannels;
  }

  NEEDLEFISH_DEVICE void load(const MarlinView<kFormat>& view, int step, int slab = 0) {
#pragma unroll
    for (int i = 0; i < kStepRows; ++i) {
      const int row = step * kStepRows + i;
      rows_[i].codes = view.codes(row, slab);
      if constexpr (kLooksUp) {
        look_up(rows_[i], view, row, slab);
      } else if (row % kSlotRows == 0) {
        rows_[i].parameters[0] =
            parameters_of(view, slab, view.reader(Plane::kScales, row / kSlotRows),
                          view.reader(Plane::kZeroPoints, row / kSlotRows));
      } else {
        rows_[i].parameters[0] = rows_[kStepRows - 1 - i].parameters[0];
      }
    }
  }

  NEEDLEFISH_DEVICE Fragment decode(int /*step*/) const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = register_channel(i);
      if constexpr (!kIsQqq) {
        fragment.word[i] = weights(rows_[0], channel, i / 2).bits;
      } else if constexpr (kHasScales) {
        const Row& row = rows_[i / 2];
        fragment.word[i] =
            permute_bytes(weights(row, channel, 0).bits, weights(row, channel, 1).bits, 0x6420);
      } else {
        // The codes are two's complement, and the scale allows for their being 16 times too large.
        fragment.word[i] = rows_[i / 2].codes.word[0] << 4 * channel & 0xf0f0f0f0;
      }
    }
    return fragment;
  }

 private:
  // Each pair has the first channel's value in its low half, and the second's in its high half.
  struct Parameters {
    X scales;
    // For each pair of codes, this is minus the integer zero point, lifted as those codes are.
    X offsets[2];
    X float_zero_points;
  };

  struct Row {
    Words<kBits> codes;
    Parameters parameters[kLooksUp ? 4 : 1];  // [input]
  };

  NEEDLEFISH_DEVICE static X lift(int pair) {
    return X::two_to_the(kLift - pair * Codes::kOddShift);
  }

  template <class Read>
  NEEDLEFISH_DEVICE static Parameters parameters_of(const MarlinView<kFormat>& view, int slab,
                                                    Read read_scales, Read read_zero_points) {
    Parameters parameters{};
    if constexpr (kHasScales) parameters.scales = {view.columns().floats(slab, read_scales)};
    u32 zero_points = 0x10001 << (kBits - 1);
    if constexpr (kFormat.zero_point != Element::kNone) {
      zero_points = view.columns().zero_points(slab, read_zero_points);
    }
    if constexpr (bytes_of(kFormat.zero_point) > 1) parameters.float_zero_points = {zero_points};
    if constexpr (bytes_of(kFormat.zero_point) > 1 || !Codes::kIsInteger) zero_points = 0;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const X as_code{zero_points << pair * Codes::kOddShift | kBase | X::negative_zero().bits};
      parameters.offsets[pair] = as_code * lift(pair);
    }
    return parameters;
  }

  // The parameters of each input's group are read from global memory. A bad index gives a NaN
  // scale.
  NEEDLEFISH_DEVICE void look_up(Row& row, const MarlinView<kFormat>& view, int tile_row,
                                 int slab) const {
    const auto address = [&](Plane plane, u32 group) {
      const PlaneView& view = (*weight_)[plane];
      const u32 row = min(group, static_cast<u32>(view.rows) - 1);
      return view.data + u64{row} * static_cast<u32>(view.row_bytes) +
             strip_ * box_of(kFormat, plane).row_bytes;
    };
    const auto reader = [&](Plane plane, u32 group) {
      return [first = address(plane, group)](u32 byte) {
        return *reinterpret_cast<const u32*>(first + byte);
      };
    };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint2 groups = view.groups(tile_row, pair);
      // Groups are sorted, so these are the ones that the next records will wait for.
      if (tile_row == 0 && pair == 0)
        prefetch_line(address(Plane::kScales, groups.x + lane_index()));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 group = i == 0 || kFormat.is_sparse ? groups.x : groups.y;
        Parameters& parameters = row.parameters[2 * pair + i];
        parameters = parameters_of(view, slab, reader(Plane::kScales, group),
                                   reader(Plane::kZeroPoints, group));
        if (group >= (*weight_)[Plane::kScales].rows)
          parameters.scales = {kNanInEitherType * 0x10001u};
      }
    }
  }

  // In QQQ, the weights are the low bytes of the result.
  NEEDLEFISH_DEVICE X weights(const Row& row, int channel, int pair) const {
    const Parameters& first = row.parameters[kLooksUp ? 2 * pair : 0];
    const Parameters& second = row.parameters[kLooksUp ? 2 * pair + 1 : 0];
    const auto own = [&](X of_first, X of_second) -> X {
      if constexpr (!kLooksUp) return of_first.broadcast(channel);
      return {permute_bytes(of_first.bits, of_second.bits, channel == 0 ? 0x5410 : 0x7632)};
    };
    const X codes{Codes::pair(row.codes.word, 2 * channel + pair).bits | (kBase != 0 ? base_ : 0)};
    const X offsets = kFormat.zero_point == Element::kUInt8
                          ? own(first.offsets[pair], second.offsets[pair])
                          : first.offsets[pair];
    X centred = multiply_add(codes, lift(pair), offsets);  // Centring is exact.
    if constexpr (bytes_of(kFormat.zero_point) > 1) {
      centred = multiply_add(own(first.float_zero_points, second.float_zero_points),
                             {X::two_to_the(kExponent).bits | X::negative_zero().bits}, centred);
    }
    if constexpr (!kHasScales) return centred;
    // Adding 1536 rounds fp16 to an integer, as kRounder does fp32.
    constexpr X kRoundsToInteger{0x66006600};
    return multiply_add(centred, own(first.scales, second.scales),
                        kIsQqq ? kRoundsToInteger : X::negative_zero());
  }

  Row rows_[kStepRows];
  u32 base_;
  const ForeignWeight* weight_;
  int strip_;
};

}  // namespace needlefish::kernels
