// Copies x into padded rows of shared memory with cp.async, one record's inputs at a time.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "layout/arguments.h"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

// kThreads threads share a tile's rows, each taking 16 bytes at a time. If the record has scales of
// its own, they follow the rows.
template <Operands kOperands, Tiling kTiling, int kThreads, Through kThrough>
class XReader {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kRecordBytes = x_record_bytes(kOperands);
  static constexpr int kRowBytes = padded_row_bytes(kOperands);
  static constexpr int kRowThreads = kRecordBytes / 16;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;
  static constexpr bool kHasScales =
      kOperands.token_parameters == TokenParameters::kScaleForEachRecord;
  static_assert(kTokens % kRowsAtOnce == 0 && kTokens <= 4 * kThreads);

 public:
  static constexpr int kScalesOffset = x_slice_bytes(kTiling, kOperands);
  static constexpr int kBytes = kScalesOffset + x_tails_slice_bytes(kTiling, kOperands);

  NEEDLEFISH_DEVICE XReader(const LinearArguments& args, int first_token, int record, u32 thread)
      : stride_(args.x_stride),
        offset_(thread / kRowThreads * kRowBytes + thread % kRowThreads * 16),
        thread_(thread) {
    const int token = first_token + thread / kRowThreads;
    const int byte = record * kRecordBytes + thread % kRowThreads * 16;
    x_ = args.x + token * args.x_stride + byte;
    rows_left_ = args.m - token;
    bytes_left_ = args.k * bytes_of(kOperands.x) - byte;
    scales_pitch_ = x_tails_pitch(args.m);
    scales_ = reinterpret_cast<const float*>(args.x_tails) +
              static_cast<i64>(record) * scales_pitch_ + first_token + 4 * thread;
    has_scales_ = static_cast<int>(4 * thread) < min(kTokens, args.m - first_token);
  }

  // Beyond K this writes zeros. Rows beyond M keep what they hold, and are never stored.
  NEEDLEFISH_DEVICE void fetch(SharedAddress rows) {
    // A size that is known only at run time takes six more instructions for each copy.
    if (kThrough == Through::kL2 && bytes_left_ >= 16) {
      copy_rows(rows, 16);
    } else {
      copy_rows(rows, max(0, min(16, bytes_left_)));
    }
    if constexpr (kHasScales) {
      copy_async<kThrough>(rows + kScalesOffset + thread_ * 16, scales_, 16, has_scales_);
    }
    // The reader moves on to the slice's next record.
    x_ += kTiling.slices * kRecordBytes;
    bytes_left_ -= kTiling.slices * kRecordBytes;
    scales_ += static_cast<i64>(kTiling.slices) * scales_pitch_;
  }

 private:
  NEEDLEFISH_DEVICE void copy_rows(SharedAddress rows, int bytes) const {
    const u8* from = x_;
#pragma unroll
    for (int row = 0; row < kTokens; row += kRowsAtOnce, from += kRowsAtOnce * stride_) {
      // Without this, each row's pointer would take registers of its own.
      asm volatile("" : "+l"(from));
      copy_async<kThrough>(rows + offset_ + row * kRowBytes, from, bytes, row < rows_left_);
    }
  }

  const u8* x_;
  i64 stride_;
  u32 offset_;
  u32 thread_;
  int rows_left_;
  int bytes_left_;
  const float* scales_;
  int scales_pitch_;
  bool has_scales_;
};

}  // namespace needlefish::kernels
