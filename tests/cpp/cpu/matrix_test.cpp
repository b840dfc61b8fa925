// The kernels for a matrix unit, at the edges of their tiles and blocks. They run on a unit written
// in plain C++, so that any processor tests them, and on AMX where there is one.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/errors.h"
#include "core/float_bits.h"
#include "cpu/backend.h"
#include "cpu/isa/matrix_kernels.h"
#include "cpu/isa/portable.h"
#include "cpu/schedule.h"
#include "tests/cpp/support/support.h"

namespace needlefish::cpu {
namespace {

using namespace testing_support;

// It reads every byte that AMX would, so that a sanitiser sees a read out of bounds.
class PlainUnit {
 public:
  explicit PlainUnit(std::int64_t step_bytes) : step_bytes_(step_bytes) {}

  template <int kHalves>
  void clear() {
    std::memset(sums_, 0, kHalves * sizeof sums_ / 2);
  }
  template <int kHalves>
  void load(const void* sums) {
    std::memcpy(sums_, sums, kHalves * sizeof sums_ / 2);
  }
  template <int kHalves>
  void store(void* sums) const {
    std::memcpy(sums, sums_, kHalves * sizeof sums_ / 2);
  }

  template <int kHalves, Operands kOperands>
  void add(const std::byte* x, const std::byte* weights) {
    for (int row = 0; row < kHalves * kMatrixRows; ++row) {
      for (std::int64_t first = 0; first < step_bytes_; first += kWordBytes) {
        for (int channel = 0; channel < kPanelChannels; ++channel) {
          add_word<kOperands>(sums_[row][channel], x + row * step_bytes_ + first,
                              weights + first * kPanelChannels + channel * kWordBytes);
        }
      }
    }
  }

 private:
  template <Operands kOperands>
  static void add_word(std::uint32_t& sum, const std::byte* x, const std::byte* weights) {
    if constexpr (kOperands == Operands::kBfloat16) {
      auto total = std::bit_cast<float>(sum);
      for (const int i : {0, 1}) {
        total +=
            load_float(x, FloatType::kBFloat16, i) * load_float(weights, FloatType::kBFloat16, i);
      }
      sum = std::bit_cast<std::uint32_t>(total);
    } else {
      using Code =
          std::conditional_t<kOperands == Operands::kSignedCodes, std::int8_t, std::uint8_t>;
      for (int i = 0; i < 4; ++i)
        sum += static_cast<std::int8_t>(x[i]) * static_cast<Code>(weights[i]);
    }
  }

  std::int64_t step_bytes_;
  std::uint32_t sums_[2 * kMatrixRows][kPanelChannels] = {};
};

constexpr MatrixKernels kPlainMatrices = matrix_kernels_of<PortableVectors<PlainUnit>, PlainUnit>(
    /*least_nibble_rows=*/2, /*least_rows=*/2);

// Each set with a matrix unit, and the one whose integer products it must match.
std::vector<std::pair<InstructionSet, InstructionSet>> sets_with_units() {
  std::vector<InstructionSet> sets{
      {"plain", &kPortableFloats, &kPortableIntegers, nullptr, &kPlainMatrices}};
  for (const std::string_view name : instruction_sets()) {
    if (find_instruction_set(name).matrices != nullptr) sets.push_back(find_instruction_set(name));
  }
  std::vector<std::pair<InstructionSet, InstructionSet>> pairs;
  pairs.reserve(sets.size());
  for (const InstructionSet& set : sets) {
    pairs.emplace_back(set, InstructionSet{"vectors", set.floats, set.integers});
  }
  return pairs;
}

struct Shape {
  std::int64_t m;
  std::int64_t k;
};

// They cover half tiles, partial batches of runs, several blocks, and several bands.
constexpr std::array<Shape, 6> kShapes{
    {{12, 16}, {16, 1100}, {21, 48}, {33, 1120}, {49, 200}, {257, 64}}};
constexpr std::int64_t kN = 37;

std::vector<float> multiply(const MatrixView& x, const Packed& packed, const InstructionSet& set,
                            bool batch_invariant = false) {
  const GuardedBytes y(x.rows * kN * size_of(x.type));
  const Gemm call{x, packed.view(), y.data()};
  run_together({&call, 1}, set, {.parallel_for = threads(2), .batch_invariant = batch_invariant});
  std::vector<float> values(x.rows * kN);
  load_floats(y.data(), x.type, 0, 1, values);
  return values;
}

void check_integers(std::string_view scheme, Shape shape) {
  const auto [m, k] = shape;
  const Packed packed(random_weight(scheme, kN, k));
  const std::vector<float> values = normal_values(m * k, 1);
  const MatrixView x{values.data(), FloatType::kFloat32, m, k, k};
  for (const auto& [set, vectors] : sets_with_units()) {
    EXPECT_TRUE(multiply(x, packed, set) == multiply(x, packed, vectors))
        << concatenate(set.name, ": ", packed.layout, " with ", m, " rows");
  }
}

TEST(MatrixUnit, GivesIntegerProductsTheBitsThatVectorsDo) {
  for (const char* const scheme :
       {"w4a8", "w4a8-azp", "w4a8-g32", "w3a4-g16-zp", "w2a8-g64-zp-azp", "w4a8-g128-2of4", "w8a8",
        "w8a8-zp-azp", "w8a8-g16-zp", "w8a4-g256-azp", "w8a8-2of4", "w5a8-g32-zp-azp", "wiq4a8"}) {
    for (const Shape shape : kShapes) check_integers(scheme, shape);
  }
  for (const std::string& scheme : gguf_schemes("a8")) check_integers(scheme, {33, 768});
}

void check_bfloat16(std::string_view scheme, Shape shape) {
  constexpr FloatType kType = FloatType::kBFloat16;
  const auto [m, k] = shape;
  const QuantizedWeight weight = random_weight(scheme, kN, k, kType);
  const Packed packed(weight);
  const ExactProduct exact(weight);
  const std::vector<std::byte> bytes = to_bytes(normal_values(m * k, 1), kType);
  const MatrixView x{bytes.data(), kType, m, k, k};
  for (const auto& [set, vectors] : sets_with_units()) {
    const std::vector<float> y = multiply(x, packed, set);
    for (std::int64_t i = 0; i < m * kN; ++i) {
      const auto [sum, magnitude] = exact.of(row_of(x, i / kN), i % kN);
      // A block has 256 additions, and there are a few more for its scale and the total.
      const double rounding = unit_roundoff(kType) * std::abs(sum) + smallest_positive(kType);
      ASSERT_NEAR(y[i], sum, rounding + 300 * 0x1p-24 * magnitude)
          << concatenate(set.name, ": ", packed.layout, " at ", i, " with ", m, " rows");
    }
    EXPECT_EQ(multiply({x.data, kType, 1, k, k}, packed, set, /*batch_invariant=*/true),
              std::vector(y.begin(), y.begin() + kN));
  }
}

TEST(MatrixUnit, MultipliesBfloat16AsCloselyAsFloat32Allows) {
  for (const char* const scheme : {"w16a16", "w4a16", "w4a16-g32", "w3a16-g128-zp",
                                   "w4a16-g128-2of4", "nvfp4", "mxfp4", "w2a16-min"}) {
    for (const Shape shape : kShapes) check_bfloat16(scheme, shape);
  }
  for (const std::string& scheme : gguf_schemes("a16")) check_bfloat16(scheme, {17, 768});
}

}  // namespace
}  // namespace needlefish::cpu
