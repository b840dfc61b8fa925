// Rows of x as codes, by the rule of layout/token_scale.h.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/buffer.h"
#include "core/gemm.h"
#include "cpu/row_kernels.h"
#include "layout/token_scale.h"

namespace needlefish::cpu {

// With fewer elements of x than this, waking threads to read them costs more than it saves.
inline constexpr std::int64_t kLeastParallelInputs = std::int64_t{1} << 15;

// The least and greatest of the values and zero. If any value is NaN, so is one of the two.
Extremes find_extremes(std::span<const float> values);

// Rounds values to codes. `inverse` is 1 / scale, and its product with a value is never NaN.
void encode(std::span<const float> values, layout::TokenCode code, float inverse,
            std::int32_t zero_point, std::span<std::uint8_t> codes);

// One quantised row, in x's own order of columns.
struct Token {
  std::span<const std::uint8_t> codes;  // [K]
  std::span<const float> scales;        // [G]
  std::int32_t zero_point;
};

// A reader of quantised rows, for one thread.
class TokenReader {
 public:
  // Reads the prologue's codes if it has any, and otherwise quantises x, after any norm.
  TokenReader(const MatrixView& x, const PackedView& weight, std::pmr::memory_resource* memory,
              const Prologue& prologue = {});

  // The result lasts until the next call.
  Token read(std::int64_t row);

 private:
  Token read_given(std::int64_t row);
  [[nodiscard]] layout::TokenScale quantize(std::span<const float> values,
                                            std::span<std::uint8_t> codes) const;

  MatrixView x_;
  ActivationView given_;
  std::optional<RmsNorm> norm_;
  layout::TokenCode code_;
  bool asymmetric_;
  bool prunes_;
  bool squared_relu_;
  std::int64_t groups_;
  std::int64_t group_size_;
  std::optional<layout::TokenScale> static_scale_;
  Buffer<float> values_;
  Buffer<std::uint8_t> codes_;
  Buffer<float> scales_;
};

}  // namespace needlefish::cpu
