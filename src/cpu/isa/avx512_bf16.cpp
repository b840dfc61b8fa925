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

// The value, in bfloat16, of each signed difference of five bits.
constexpr auto kDifferences = [] {
  std::array<std::uint16_t, 32> values{};
  for (int index = 0; index < 32; ++index) {
    const auto value = static_cast<float>(index < 16 ? index : index - 32);
    values[index] = __builtin_bit_cast(std::uint32_t, value) >> 16;
  }
  return values;
}();

// What a code less its zero point indexes. A table's codes have no zero point.
__m512i values_of(const PanelBlock& panel) {
  if (panel.values == nullptr) return __builtin_bit_cast(__m512i, kDifferences);
  const Words values = __builtin_bit_cast(Words, _mm512_loadu_ps(panel.values)) >> 16;
  return _mm512_castsi256_si512(_mm512_maskz_cvtepi32_epi16(Isa::kAllLanes, Isa::raw(values)));
}

Words implied_zero_points(const PanelBlock& panel) {
  return Words{} +
         (panel.values == nullptr ? static_cast<std::uint32_t>(panel.zero_code) * kEachByte : 0);
}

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
        values_(values_of(weights.panel)),
        zero_code_(implied_zero_points(weights.panel)) {}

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
    if (panel.zero_point_kind != ZeroPoints::kInteger) return zero_code_;
    return load_small_integers<Isa, 4>(panel.zero_points + vector / 2 * weights_.panels.stride,
                                       panel.slot_group[run], vector % 2 * kNibbleRowBytes) *
           kEachByte;
  }

  // The pairs of nibbles are of positions 0 and 2, 1 and 3, 4 and 6, and 5 and 7.
  [[nodiscard]] Words decode(const auto& stream, int vector, Words zero_points, int pair) const {
    if constexpr (kBits == 16) return stream.codes(pair, vector);
    const Words nibbles = stream.quad(pair / 2, vector);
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

constexpr Bfloat16Kernels kAvx512Bfloat16{
    TileKernelsOf<Isa, Bfloat16Runs<4, 8>>::table_with_stored(),
    TileKernelsOf<Isa, Bfloat16Runs<16, 12>>::table()};

}  // namespace needlefish::cpu
