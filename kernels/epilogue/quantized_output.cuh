// Quantises a warp's gated outputs as the next layer's x, with -ag128, and stores the codes. They
// and their scales have the bits that quantize.cuh would make from the 16-bit outputs.
#pragma once

#include "kernels/epilogue/store.cuh"
#include "kernels/ptx/fp8.cuh"
#include "kernels/ptx/tma.cuh"

namespace needlefish::kernels {

// A warp holds one group of outputs for 16 tokens. Four lanes share two tokens, and each lane has
// two of every eight outputs.
template <Element kType>
class QuantizedOutput {
  static constexpr int kTokens = 16;
  static constexpr int kPairs = kRecordInputs / 8;

 public:
  Pair<kType> values[2][kPairs];

  // `box` is shared memory for the codes, which leave it in whole rows.
  NEEDLEFISH_DEVICE void store(const LinearArguments& args, OutputOrigin origin,
                               SharedAddress box) const {
    const int lane = lane_index();
    const int column = origin.channel / 2;
    const auto has_token = [&](int row) {
      return origin.token + row >= origin.token_begin && origin.token + row < origin.token_end;
    };
    const auto place = [&](int row, int byte) {
      return box + swizzled_offset<kRecordInputs>(row, byte);
    };
    __syncwarp();  // The previous tile has left the box.
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int row = lane / 4 + 8 * second;
      const float scale = scale_of(values[second]);
      if (lane % 4 == 0 && has_token(row)) {
        args.y_scales[i64{column / kRecordInputs} * x_tails_pitch(args.m) + origin.token + row] =
            scale;
      }
      const float inverse = __frcp_rn(scale);
#pragma unroll
      for (int i = 0; i < kPairs; i += 2) {
        const auto scaled = [&](int j) {
          return __fmul_rn(values[second][i + j / 2].get(j % 2), inverse);
        };
        const u32 codes = round_to_fp8({scaled(0), scaled(1), scaled(2), scaled(3)});
        store_shared(place(row, 8 * i + lane_column(lane)), static_cast<u16>(codes));
        store_shared(place(row, 8 * i + 8 + lane_column(lane)), static_cast<u16>(codes >> 16));
      }
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTokens; first += 4) {
      const int row = first + lane / 8;
      const auto codes = load_shared<uint4>(place(row, lane % 8 * 16));
      u8* const to =
          reinterpret_cast<u8*>(args.y) + i64{origin.token + row} * (args.n / 2) + column;
      if (has_token(row)) reinterpret_cast<uint4*>(to)[lane % 8] = codes;
    }
  }

 private:
  NEEDLEFISH_DEVICE static float scale_of(const Pair<kType> (&token)[kPairs]) {
    Pair<kType> largest{};
#pragma unroll
    for (const Pair<kType> pair : token) largest = higher(largest, {pair.bits & 0x7fff7fff});
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      largest = higher(largest, {__shfl_xor_sync(~0u, largest.bits, distance)});
    }
    const float size = higher(largest, largest.broadcast(1)).get(0);
    return isfinite(size) ? symmetric_scale(TokenCode::kFp8, 0, size).scale : not_a_number();
  }
};

}  // namespace needlefish::kernels
