// Runs of products of bfloat16 x and either bfloat16 weights or codes of up to 4 bits, for
// tile_kernels.h. A code less its zero point is exact in bfloat16, and every product in float32.
#include <array>

#include "cpu/isa/avx512.h"
#include "cpu/isa/dots.h"
#include "cpu/isa/groups.h"
#include "cpu/isa/tile_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

using Isa = Avx512Vectors<Local>;
using Words = Isa::Words;
using Floats = Isa::Floats;

// Each has the value, in bfloat16, of every index of five bits.
using Values = std::array<std::uint16_t, 32>;

consteval Values values_of(auto value_at) {
  Values values{};
  for (int index = 0; index < 32; ++index) {
    values[index] = __builtin_bit_cast(std::uint32_t, static_cast<float>(value_at(index))) >> 16;
  }
  return values;
}

constexpr Values kDifferences =
    values_of([](int index) { return index < 16 ? index : index - 32; });
constexpr Values kFp4 = values_of([](int index) { return kFp4Values[index % 16]; });

template <int kBits, int kMostRows>
class Bfloat16Runs {
 public:
  using Sum = Floats;
  static constexpr int kTileRows = kMostRows;
  static constexpr int kTileVectors = 2;
  static constexpr int kStoredBits = kBits;
  static constexpr int kInputBytes = 2;

  Bfloat16Runs(const RunPanel& weights, const TiledBand& /*band*/, std::int64_t /*first_row*/)
      : weights_(weights),
        values_(__builtin_bit_cast(__m512i, weights.is_fp4 ? kFp4 : kDifferences)),
        zero_code_(Words{} + static_cast<std::uint32_t>(weights.panel.zero_code) * 0x01010101U) {}

  static Floats to_floats(Floats sums) { return sums; }

  template <int kRows, int kVectors, typename Stream>
  [[gnu::always_inline]] void sum(Floats (&sums)[kRows][kVectors], Stream& stream, std::int64_t run,
                                  std::int64_t /*channel*/) const {
    Words zero_points[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) zero_points[i] = zero_points_of(run, i);
    // One chain of sums, however few the rows, so that each has the same bits in any batch.
    clear(sums);
    std::int64_t steps = steps_in_slot<Isa>(weights_.panel);
    do {
#pragma GCC unroll 4
      for (int pair = 0; pair < 4; ++pair) {
        Words weights[kVectors];
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) weights[i] = decode(stream, i, zero_points[i], pair);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
          for (int i = 0; i < kVectors; ++i) {
            sums[row][i] = add_products(sums[row][i], weights[i], stream.inputs(pair, row));
          }
        }
      }
      stream.advance();
    } while (--steps > 0);
  }

 private:
  static Floats add_products(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }

  // In every byte.
  [[nodiscard]] Words zero_points_of(std::int64_t run, int vector) const {
    const PanelBlock& panel = weights_.panel;
    if (panel.zero_point_kind == ZeroPoints::kNone) return zero_code_;
    return load_integer_zero_points<Isa, 4>(panel.zero_points + vector / 2 * weights_.panels.stride,
                                            panel.slot_group[run], vector % 2 * kNibbleRowBytes) *
           0x01010101U;
  }

  // The pairs of nibbles are of positions 0 and 2, 1 and 3, 4 and 6, and 5 and 7.
  [[nodiscard]] Words decode(const auto& stream, int vector, Words zero_points, int pair) const {
    if constexpr (kBits == 16) return stream.codes(pair, vector);
    const Words nibbles = stream.codes(0, vector) >> (pair / 2 * 4) & 0x0F0F0F0FU;
    const Words differences =
        Isa::as_words(_mm512_sub_epi8(Isa::raw(nibbles), Isa::raw(zero_points)));
    return Isa::as_words(
        _mm512_permutexvar_epi16(Isa::raw(differences >> (pair % 2 * 8)), values_));
  }

  const RunPanel& weights_;
  __m512i values_;
  Words zero_code_;
};

}  // namespace

constexpr Bfloat16Kernels kAvx512Bfloat16{TileKernelsOf<Isa, Bfloat16Runs<4, 8>>::table(),
                                          TileKernelsOf<Isa, Bfloat16Runs<16, 12>>::table()};

}  // namespace needlefish::cpu
