#include "cpu/isa/integer_kernels.h"
#include "cpu/isa/neon.h"

namespace needlefish::cpu {
namespace {

struct Local;

struct I8mm : NeonVectors<Local> {};

// One instruction takes two rows by two channels over a whole step. An odd row takes dot products.
template <int kOffset>
class MatrixDot {
  using Words = I8mm::Words;

 public:
  static constexpr int kTileRows = 10;
  static constexpr int kTileVectors = 2;
  static constexpr int kCodeOffset = kOffset;

  template <int kRows, int kVectors, typename Stream, typename Decode>
  [[gnu::always_inline]] static void sum(Words (&sums)[kRows][kVectors], Stream& stream,
                                         Decode decode, std::int64_t steps) {
    clear(sums);
    do {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const Words first = decode(stream, 0, i);
        const Words last = decode(stream, 1, i);
#pragma GCC unroll 8
        for (int row = 0; row + 1 < kRows; row += 2) {
          const int8x16_t inputs =
              vld1q_s8(reinterpret_cast<const std::int8_t*>(stream.x) + row * kWordPositions);
          sums[row][i] = add_square(sums[row][i], inputs, vzip1q_u32(first, last));
          sums[row + 1][i] = add_square(sums[row + 1][i], inputs, vzip2q_u32(first, last));
        }
        if constexpr (kRows % 2 == 1) {
          Words& odd = sums[kRows - 1][i];
          odd = I8mm::add_products(odd, first, stream.inputs(0, kRows - 1));
          odd = I8mm::add_products(odd, last, stream.inputs(1, kRows - 1));
        }
      }
      stream.advance();
    } while (--steps > 0);
    transpose_pairs(sums);
  }

 private:
  static Words add_square(Words sums, int8x16_t inputs, Words codes) {
    return vreinterpretq_u32_s32(
        vmmlaq_s32(vreinterpretq_s32_u32(sums), inputs, vreinterpretq_s8_u32(codes)));
  }

  // From two squares of two rows by two channels, to two rows of four channels.
  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void transpose_pairs(Words (&sums)[kRows][kVectors]) {
#pragma GCC unroll 8
    for (int row = 0; row + 1 < kRows; row += 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const uint64x2_t upper = vreinterpretq_u64_u32(sums[row][i]);
        const uint64x2_t lower = vreinterpretq_u64_u32(sums[row + 1][i]);
        sums[row][i] = vreinterpretq_u32_u64(vzip1q_u64(upper, lower));
        sums[row + 1][i] = vreinterpretq_u32_u64(vzip2q_u64(upper, lower));
      }
    }
  }
};

}  // namespace

constexpr IntegerKernels kI8mmIntegers =
    integer_kernels_of<I8mm, MatrixDot<0>, MatrixDot<kNeonByteOffset>>();

}  // namespace needlefish::cpu
