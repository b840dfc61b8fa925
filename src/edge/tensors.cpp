#include "edge/tensors.h"

#include <algorithm>

#include "core/errors.h"

namespace needlefish::edge {
namespace {

constexpr ElementType element_type(FloatType type) { return static_cast<ElementType>(type); }

void require_type(std::string_view name, const Tensor& tensor, ElementType type) {
  require(tensor.type == type, "linear: ", name, " must be ", type, ", got ", tensor.type);
}

template <typename Wide, typename Narrow>
Buffer<Wide> widen(std::string_view name, const Tensor& given, ElementType wide, ElementType narrow,
                   std::pmr::memory_resource* memory) {
  if (given.type != narrow) require_type(name, given, wide);
  Buffer<Wide> values(count_elements(given.sizes), memory);
  if (given.type == wide) {
    std::copy_n(static_cast<const Wide*>(given.data), values.size(), values.begin());
  } else {
    std::copy_n(static_cast<const Narrow*>(given.data), values.size(), values.begin());
  }
  return values;
}

// Returns its number of rows.
std::int64_t check_x(const Layer& layer, const Tensor& x) {
  require(!x.sizes.empty() && x.sizes.size() <= kMaxRank, "linear: x must have from 1 to ",
          kMaxRank, " dimensions, got ", x.sizes.size());
  require(x.sizes.back() == layer.layout.info.k,
          "linear: the last dimension of x must be the weight's K = ", layer.layout.info.k,
          ", got ", x.sizes.back());
  if (layer.rule == Rule::kScheme) require_type("x", x, element_type(layer.type));
  require(x.type <= ElementType::kBFloat16 || x.type == ElementType::kInt8,
          "linear: x must be floats or int8, got ", x.type);
  const std::int64_t rows = count_elements(x.sizes.first(x.sizes.size() - 1));
  require(rows <= kMaxRows, "linear: x must have from 0 to ", kMaxRows, " rows, got ", rows);
  return rows;
}

}  // namespace

std::int64_t count_elements(std::span<const std::int32_t> sizes) {
  std::int64_t count = 1;
  for (const std::int32_t size : sizes) {
    require(!__builtin_mul_overflow(count, size, &count),
            "linear: a tensor must have under 2^63 elements, got more");
  }
  return count;
}

std::size_t count_bytes(const Tensor& tensor) {
  return count_elements(tensor.sizes) * size_of(tensor.type);
}

Tensor tensor_of(const Program& program, ConstantBytes bytes, std::size_t constant) {
  return {bytes[constant].data(), program.constants[constant].type,
          program.constants[constant].sizes};
}

PackedView weight_of(const Layer& layer, const Tensor& packed) {
  require_type("the packed weight", packed, ElementType::kUint8);
  return {layer.layout, {static_cast<const std::byte*>(packed.data), count_bytes(packed)}};
}

Tensors::Tensors(const Program& program, ConstantBytes constants, const Arguments& arguments,
                 std::pmr::memory_resource* memory)
    : program_(program),
      constants_(constants),
      arguments_(arguments),
      memory_(memory),
      results_(memory) {
  results_.reserve(program.layers.size());  // Views of the results must stay valid.
}

Tensor Tensors::operator[](TensorIndex index) const {
  if (index == kNoTensor) return {};
  if (index < program_.inputs) return arguments_.input(index);
  if (index >= program_.first_result()) return results_[index - program_.first_result()].view();
  return tensor_of(program_, constants_, index - program_.inputs);
}

Result& Tensors::add_result() {
  const Layer& layer = program_.layers[results_.size()];
  const WeightInfo& info = layer.layout.info;
  const Tensor x = (*this)[layer.x];
  const std::int64_t rows = check_x(layer, x);
  const std::int64_t columns = output_columns(info.n, layer.activation);
  check_floats("the bias", layer.bias, layer.type, info.n);
  check_floats("the norm's weight", layer.norm_weight, layer.type, info.k);
  check_floats("the residual", layer.residual, layer.type, rows * columns);

  Result& y = results_.emplace_back();
  y.type = layer.returns_codes ? ElementType::kInt8 : element_type(layer.type);
  y.rank = x.sizes.size();
  std::ranges::copy(x.sizes, y.sizes.begin());
  y.sizes[y.rank - 1] = static_cast<std::int32_t>(columns);
  y.rows = rows;
  return y;
}

WideScales Tensors::scales_of(const Layer& layer) const {
  return {widen<double, float>("the scales of x", (*this)[layer.scales], ElementType::kFloat64,
                               ElementType::kFloat32, memory_),
          widen<std::int64_t, std::int32_t>("the zero points of x", (*this)[layer.zero_points],
                                            ElementType::kInt64, ElementType::kInt32, memory_)};
}

void Tensors::check_floats(std::string_view name, TensorIndex index, FloatType type,
                           std::int64_t count) const {
  if (index == kNoTensor) return;
  const Tensor given = (*this)[index];
  require_type(name, given, element_type(type));
  const std::int64_t found = count_elements(given.sizes);
  require(found == count, "linear: ", name, " must have ", count, " elements, got ", found);
}

}  // namespace needlefish::edge
