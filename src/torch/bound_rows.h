// An x of [..., K], the operands that go with it, and what a call on them borrows from PyTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/gemm.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// The mode that `set_batch_invariant` last set.
bool is_batch_invariant();

// The tensors that go with an x that is already quantised.
struct TokenTensors {
  Tensor scales;
  OptionalTensor zero_points;
  ScalarType y_type;
};

// Their part of an operator's schema. `source` is the x that the codes were made from.
inline constexpr std::string_view kTokenArguments =
    ", Tensor scales, Tensor? zero_points, ScalarType dtype, Tensor? source";

// The norm before a layer and the residual after it.
struct Neighbours {
  OptionalTensor norm_weight;
  double norm_epsilon = 0;
  OptionalTensor residual;
};

// A call's options as an operator receives them. BoundRows makes GemmOptions of these.
struct OptionArguments {
  const OptionalTensor& bias;
  const std::optional<Text>& activation;
  bool fast_accum = false;
  std::optional<TokenTensors> tokens{};
  Neighbours neighbours{};  // Experts take none.
};

// The part of a schema that every product has for its options.
inline constexpr std::string_view kOptionArguments =
    ", Tensor? bias, str? activation, bool fast_accum";

// The options in the schema of an operator that writes into a test's own y.
inline constexpr std::string_view kTestArguments =
    ", Tensor? bias, str? activation, str? configuration, bool fast_accum=False, "
    "Tensor? scales=None, Tensor? zero_points=None";

ScalarType code_type(const Scheme& scheme);

// BoundRows checks each operand, which must outlive it, and owns any copies and scratch. Those may
// be freed once the work is queued: PyTorch's allocator reuses them only for later work on its
// stream.
class BoundRows {
 public:
  BoundRows(std::string_view operation, Tensor x);
  BoundRows(const BoundRows&) = delete;  // The context points back here.
  BoundRows& operator=(const BoundRows&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }

  // These two make a call that lacks only y.
  Gemm gemm(const Tensor& packed, const Text& layout, const OptionArguments& given);
  GroupedGemm grouped_gemm(const Tensor& packed, const Text& layout, const Tensor& offsets,
                           const OptionArguments& given);

  // x as a matrix: with its data, or only its shape and the given type.
  MatrixView floats(std::int64_t k);
  [[nodiscard]] MatrixView sized(std::int64_t k, FloatType type) const;

  // `sizes` are those of the bias, and `type` is its type.
  Epilogue epilogue(FloatType type, const OptionArguments& given, std::string_view axes,
                    Sizes sizes);

  [[nodiscard]] PackedView weight(const Tensor& packed, const Text& layout) const;
  [[nodiscard]] ExpertsView experts(std::string_view name, const Tensor& packed,
                                    const Text& layout) const;

  // An operand's contiguous data. `axes` spells the sizes for an error, as "[E, N]".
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

  // The data of a y that the caller supplies, for the rows of `x`.
  [[nodiscard]] void* output(const Tensor& y, const MatrixView& x, std::int64_t columns) const;

 private:
  [[nodiscard]] PackedView packed_view(std::string_view name, const Tensor& packed,
                                       const Text& layout) const;
  // If x is quantised, the matrix has no data, and the prologue has its codes.
  std::pair<MatrixView, Prologue> prologue(const WeightInfo& info, const OptionArguments& given);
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
