// The source of weights in our own layout, where a strip's records are contiguous. source.cuh
// describes each member.
#pragma once

#include "kernels/decode/decoder_16.cuh"
#include "kernels/decode/decoder_8.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace needlefish::kernels {

template <Operands kOperands>
struct NativeSource {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr int kFetchedBytes = record_bytes(kFormat);
  static constexpr int kStepOffset = direct_offset(kFormat, 0, kStepBytes);
  static constexpr bool kUnrollsFetches = true;

  using Maps = TensorMaps;
  using View = NativeView<kFormat>;
  template <Scaling kScaling>
  using Decoder = Choose<kScaling == Scaling::kByStrip, DecoderByStrip<kOperands>,
                         Choose<bytes_of(kOperands.x) == 1, Decoder8<kOperands, kScaling>,
                                Decoder16<kOperands, kScaling>>>;

  NEEDLEFISH_DEVICE static const u8* address_of(const LinearArguments& args, RecordIndex index) {
    const i64 records = static_cast<i64>(index.strip) * args.strip_records + index.record;
    return args.experts.array(args.records, index.expert) + records * kFetchedBytes;
  }

  NEEDLEFISH_DEVICE static void prefetch(const Maps& /*maps*/) {}

  // This fetches `count` records, of at most kMostRecords, into each of the cluster's kBlocks.
  template <int kBlocks, int kMostRecords>
  NEEDLEFISH_DEVICE static void fetch(SharedAddress to, const LinearArguments& args,
                                      const Maps& /*maps*/, RecordIndex first, int count,
                                      Barrier barrier) {
    stream_bytes<kBlocks>(to, address_of(args, first), count * kFetchedBytes,
                          weight_policy(args.rereads_weights), barrier);
  }

  template <int kThreads>
  class Copier {
   public:
    // `offset` is where the record goes within a stage.
    NEEDLEFISH_DEVICE Copier(const LinearArguments& args, RecordIndex first, u32 offset, u32 thread)
        : from_(address_of(args, first) + thread * 16),
          offset_(offset + thread * 16),
          thread_(thread) {}

    NEEDLEFISH_DEVICE void copy(const LinearArguments& /*args*/, SharedAddress stage) const {
      stream_together<kFetchedBytes, kThreads>(stage + offset_, from_, thread_);
    }

    NEEDLEFISH_DEVICE void advance(int records) { from_ += records * kFetchedBytes; }

   private:
    const u8* from_;
    u32 offset_;
    u32 thread_;
  };

  NEEDLEFISH_DEVICE static MatrixDescriptor descriptor(SharedAddress record) {
    return MatrixDescriptor::of_direct_codes(record, kFormat);
  }

  template <class T, int kChunks>
  NEEDLEFISH_DEVICE static void order_channels(ChunkOf<T> (& /*accumulators*/)[kChunks]) {}

  NEEDLEFISH_DEVICE static float2 load_channel_scales(const LinearArguments& args, int channel,
                                                      int expert) {
    const auto* const scales = static_cast<const float*>(args.channel_scales);
    return *reinterpret_cast<const float2*>(args.experts.array(scales, expert) + channel);
  }

  NEEDLEFISH_DEVICE static float2 channel_scales(float2 loaded) { return loaded; }

  NEEDLEFISH_DEVICE static float scale_and_add(float sum, float channel_scale, float token_scale,
                                               float bias) {
    return fmaf(sum * channel_scale, token_scale, bias);
  }
};

}  // namespace needlefish::kernels
