// The operands of a call on x, checked, and what the call borrows from PyTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "needlefish/linear.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// What goes with an x that is codes.
struct TokenTensors {
  Tensor scales;
  OptionalTensor zero_points;
  ScalarType y_type;
};

// Owns any copies and scratch that the call needs. Those may be freed as soon as the work is
// queued: PyTorch's allocator reuses them only for later work on the same stream.
class BoundCall {
 public:
  BoundCall(std::string_view operation, Tensor x, const Tensor& packed, const Text& layout,
            std::optional<TokenTensors> tokens = std::nullopt);
  BoundCall(const BoundCall&) = delete;  // The context points back here.
  BoundCall& operator=(const BoundCall&) = delete;

  // After this, `call` is complete but for y.
  void bind_options(OptionalTensor bias, const std::optional<Text>& activation, bool fast_accum);

  // Shaped like x, but for its last dimension.
  [[nodiscard]] Tensor allocate_rows(std::int64_t columns, ScalarType type) const;

  LinearCall call;
  Context context;

 private:
  void check_device(std::string_view name, const Tensor& operand) const;
  void bind_floats();
  void bind_codes(TokenTensors& tokens);
  void bind_per_token(std::string_view name, Tensor& tensor, ScalarType type,
                      std::int64_t columns) const;
  void bind_context();

  std::string_view operation_;
  Tensor x_;
  std::optional<TokenTensors> tokens_;
  OptionalTensor bias_;
  OptionalTensor scratch_;
};

}  // namespace needlefish::binding
