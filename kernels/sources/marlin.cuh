// The source of weights in the layouts of Marlin, 2:4 Marlin and QQQ. source.cuh describes each
// member.
#pragma once

#include "kernels/sources/foreign.cuh"
#include "kernels/sources/marlin_decoder.cuh"

namespace needlefish::kernels {

template <Operands kOperands>
class MarlinSource : public ForeignSource<kOperands.format> {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kScalesHaveXsType = bytes_of(kOperands.x) == 2;

 public:
  using View = MarlinView<kFormat>;
  template <Scaling>
  using Decoder = MarlinDecoder<kOperands>;

  NEEDLEFISH_DEVICE static float2 load_channel_scales(const LinearArguments& args, int channel,
                                                      int /*expert*/) {
    return {load_scale(args, channel), load_scale(args, channel + 1)};
  }

  NEEDLEFISH_DEVICE static float2 channel_scales(float2 loaded) {
    if constexpr (kScalesHaveXsType) {
      const auto widen = [](float bits) { return Pair<kOperands.x>{__float_as_uint(bits)}.get(0); };
      return {widen(loaded.x), widen(loaded.y)};
    }
    return loaded;
  }

  NEEDLEFISH_DEVICE static float scale_and_add(float sum, float channel_scale, float token_scale,
                                               float bias) {
    return fmaf(sum * channel_scale, token_scale, bias);
  }

 private:
  // A 16-bit scale is left as its bits, so that no instruction waits for the load yet.
  NEEDLEFISH_DEVICE static float load_scale(const LinearArguments& args, int channel) {
    const int column = stored_column(channel_scale_order(kFormat), channel);
    if constexpr (!kScalesHaveXsType) {
      return MarlinSource::float_scale(args, column);
    } else if constexpr (kFormat.scale == Element::kNone) {
      return __uint_as_float(static_cast<const u16*>(args.channel_scales)[column]);
    } else {
      return __uint_as_float(Pair<kOperands.x>::two_to_the(0).bits);
    }
  }
};

}  // namespace needlefish::kernels
