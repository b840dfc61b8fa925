// Experts: weights of one layout, each of which multiplies its own rows of x.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "needlefish/linear.h"

namespace needlefish {

inline constexpr std::int64_t kMaxExperts = 4096;

// A layout that holds each of them. They have one WeightInfo, but each its own group_index.
PackedLayout plan_layout(std::span<const QuantizedView> experts, DeviceFamily family);

// Expert e is packed at e times this many bytes.
std::size_t expert_stride(const PackedLayout& layout);

struct ExpertsView {
  PackedLayout layout;               // Of each.
  std::span<const std::byte> bytes;  // A stride for each, and aligned to 16 bytes.

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] PackedView operator[](std::int64_t expert) const;
};

// The fields are as in LinearCall.
struct GroupedCall {
  MatrixView x;
  ExpertsView experts;
  // [E], on the device: expert e takes the rows from offsets[e - 1], or 0, up to offsets[e]. Rows
  // that no expert takes get zeros.
  const std::int32_t* offsets = nullptr;
  const void* bias = nullptr;  // [E, N]
  Activation activation = Activation::kNone;
  void* y = nullptr;
  bool fast_accum = false;
  ActivationView quantized_x{};
};

// Offsets that decrease or pass the end of x throw on the CPU. A GPU fills y with NaN instead,
// since it never waits for them: a graph may be replayed with others.
void grouped_linear(const GroupedCall& call, const Context& context);

}  // namespace needlefish
