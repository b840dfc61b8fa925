// The tensors of one call of a Program. Every device checks a layer's operands through this.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <string_view>
#include <vector>

#include "core/buffer.h"
#include "edge/interpreter.h"
#include "edge/linear.h"

namespace needlefish::edge {

std::int64_t count_elements(std::span<const std::int32_t> sizes);
std::size_t count_bytes(const Tensor& tensor);

Tensor tensor_of(const Program& program, ConstantBytes bytes, std::size_t constant);
PackedView weight_of(const Layer& layer, const Tensor& packed);

// The y of a layer.
struct Result {
  void* data;
  ElementType type;
  std::size_t rank;
  std::array<std::int32_t, kMaxRank> sizes;
  std::int64_t rows;
  Buffer<std::byte> memory;  // Empty unless `data` is in it.

  [[nodiscard]] Tensor view() const { return {data, type, std::span(sizes).first(rank)}; }
};

// A copy of the scales and zero points of x, which a program may hold in narrower types.
struct WideScales {
  Buffer<double> scales;
  Buffer<std::int64_t> zero_points;

  [[nodiscard]] GivenScales view() const { return {scales, zero_points}; }
};

class Tensors {
 public:
  Tensors(const Program& program, ConstantBytes constants, const Arguments& arguments,
          std::pmr::memory_resource* memory);

  // kNoTensor gives one with no data.
  Tensor operator[](TensorIndex index) const;

  // Checks the types and sizes of the next layer's operands, and adds its y, as yet with no data.
  Result& add_result();

  // The layer has them.
  [[nodiscard]] WideScales scales_of(const Layer& layer) const;

 private:
  void check_floats(std::string_view name, TensorIndex index, FloatType type,
                    std::int64_t count) const;

  const Program& program_;
  ConstantBytes constants_;
  const Arguments& arguments_;
  std::pmr::memory_resource* memory_;
  std::pmr::vector<Result> results_;
};

}  // namespace needlefish::edge
