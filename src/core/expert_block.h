// A whole block of experts, for the binding. Each token goes to a few experts:
//
//   y[t] = Σ_j weights[t,j] down_e(activation(gate_up_e(x[t]))),  where e = indices[t,j]
//
// Each layer's output is rounded to x's type. The sum is float32, in the order of j.
#pragma once

#include <cstdint>

#include "core/gemm.h"

namespace needlefish {

inline constexpr std::int64_t kMaxChoices = kMaxExperts;

struct ExpertLayer {
  ExpertsView experts;
  GemmOptions options{};  // The block takes float x, so the prologue has no codes.
};

struct ExpertBlockCall {
  MatrixView x;  // [T, K of gate_up]
  // [T, choices] and contiguous. An index of -1 or E stands for an expert that is elsewhere.
  const std::int64_t* indices = nullptr;
  MatrixView weights;  // [T, choices]
  ExpertLayer gate_up;
  ExpertLayer down;
  void* y = nullptr;  // [T, N of down] of x's type, and aligned to 16 bytes.
};

}  // namespace needlefish
