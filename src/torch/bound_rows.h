// An x of [..., K], the operands that go with it, and what a call on them borrows from PyTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "needlefish/experts.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// As `set_batch_invariant` left it.
bool is_batch_invariant();

// What goes with an x that is codes.
struct TokenTensors {
  Tensor scales;
  OptionalTensor zero_points;
  ScalarType y_type;
};

// The same in an operator's schema, with the x that the codes were made from.
inline constexpr std::string_view kTokenArguments =
    ", Tensor scales, Tensor? zero_points, ScalarType dtype, Tensor? source";

ScalarType code_type(const Scheme& scheme);

// Checks each operand, which must outlive it, and owns any copies and scratch. Those may be freed
// as soon as the work is queued: PyTorch's allocator reuses them only for later work on its stream.
class BoundRows {
 public:
  BoundRows(std::string_view operation, Tensor x);
  BoundRows(const BoundRows&) = delete;  // The context points back here.
  BoundRows& operator=(const BoundRows&) = delete;

  [[nodiscard]] std::string_view operation() const { return operation_; }
  [[nodiscard]] const Context& context() const { return context_; }

  // x as a matrix, with its data.
  MatrixView floats(std::int64_t k);

  // The same or, if x is codes and so has `tokens`, its size and its arrays.
  std::pair<MatrixView, ActivationView> floats_or_codes(const WeightInfo& info,
                                                        const std::optional<TokenTensors>& tokens);

  [[nodiscard]] PackedView weight(std::string_view name, const Tensor& packed,
                                  const Text& layout) const;
  [[nodiscard]] ExpertsView experts(std::string_view name, const Tensor& packed,
                                    const Text& layout) const;

  // Its contiguous data. `axes` spells the sizes for an error, as "[E, N]".
  template <typename Element = void>
  const Element* array(std::string_view name, const Tensor& tensor, ScalarType type,
                       std::string_view axes, Sizes sizes) {
    check_array(name, tensor, type, axes, sizes);
    return static_cast<const Element*>(contiguous_data(tensor));
  }
  const void* bias(std::string_view name, const OptionalTensor& tensor, ScalarType x_type,
                   std::string_view axes, Sizes sizes);

  // x's shape, but for its last dimension.
  [[nodiscard]] std::vector<std::int64_t> shape(std::int64_t columns) const;
  [[nodiscard]] Tensor allocate(std::int64_t columns, ScalarType type) const;

 private:
  [[nodiscard]] MatrixView sized(std::int64_t k, FloatType type) const;
  void check_operand(std::string_view name, const Tensor& operand) const;
  void check_array(std::string_view name, const Tensor& tensor, ScalarType type,
                   std::string_view axes, Sizes sizes) const;
  const void* contiguous_data(const Tensor& tensor);

  std::string_view operation_;
  Tensor x_;
  std::vector<Tensor> held_;
  Context context_;
};

}  // namespace needlefish::binding
