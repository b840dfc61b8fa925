// Copies x into padded rows of shared memory with cp.async, one record's inputs at a time.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "layout/arguments.h"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// kThreads threads share kTokens rows, 16 threads to a row.
template <int kTokens, int kThreads, Through kThrough>
class XReader {
  static constexpr int kRowThreads = kRecordInputs * 2 / 16;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;
  static_assert(kTokens % kRowsAtOnce == 0);

 public:
  NEEDLEFISH_DEVICE XReader(const LinearArguments& args, int first_token, int record, u32 thread)
      : stride_(args.x_stride),
        offset_(thread / kRowThreads * kPaddedRowBytes + thread % kRowThreads * 16) {
    const int token = first_token + thread / kRowThreads;
    const int input = record * kRecordInputs + thread % kRowThreads * 8;
    x_ = args.x + token * args.x_stride + input;
    rows_left_ = args.m - token;
    bytes_left_ = 2 * (args.k - input);
  }

  // Beyond K this writes zeros. Rows beyond M keep what they hold, and are never stored.
  NEEDLEFISH_DEVICE void fetch(SharedAddress rows) const {
    const u16* from = x_;
#pragma unroll
    for (int row = 0; row < kTokens; row += kRowsAtOnce, from += kRowsAtOnce * stride_) {
      asm volatile("" : "+l"(from));  // Or each row's pointer is kept in registers of its own.
      copy_async<kThrough>(rows + offset_ + row * kPaddedRowBytes, from,
                           max(0, min(16, bytes_left_)), row < rows_left_);
    }
  }

  NEEDLEFISH_DEVICE void advance(int records) {
    x_ += records * kRecordInputs;
    bytes_left_ -= 2 * records * kRecordInputs;
  }

 private:
  const u16* x_;
  i64 stride_;
  u32 offset_;
  int rows_left_;
  int bytes_left_;
};

}  // namespace needlefish::kernels
