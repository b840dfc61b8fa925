#include "edge/interpreter.h"

#include <algorithm>
#include <array>
#include <memory_resource>
#include <vector>

#include "api/checks.h"
#include "api/run.h"
#include "core/buffer.h"
#include "core/errors.h"
#include "cpu/packed_layout.h"
#include "edge/linear.h"

namespace needlefish::edge {
namespace {

constexpr ElementType element_type(FloatType type) { return static_cast<ElementType>(type); }

std::int64_t count_elements(std::span<const std::int32_t> sizes) {
  std::int64_t count = 1;
  for (const std::int32_t size : sizes) {
    require(!__builtin_mul_overflow(count, size, &count),
            "linear: a tensor must have under 2^63 elements, got more");
  }
  return count;
}

void require_type(std::string_view name, const Tensor& tensor, ElementType type) {
  require(tensor.type == type, "linear: ", name, " must be ", type, ", got ", tensor.type);
}

Tensor tensor_of(const Program& program, ConstantBytes bytes, std::size_t constant) {
  return {bytes[constant].data(), program.constants[constant].type,
          program.constants[constant].sizes};
}

PackedView weight_of(const Layer& layer, const Tensor& packed) {
  require_type("the packed weight", packed, ElementType::kUint8);
  return {layer.layout,
          {static_cast<const std::byte*>(packed.data),
           static_cast<std::size_t>(count_elements(packed.sizes))}};
}

// Copies the scales or zero points of x, which a program may hold in either of two types.
template <typename Wide, typename Narrow>
Buffer<Wide> widen(std::string_view name, const Tensor& given, ElementType wide, ElementType narrow,
                   const Context& context) {
  if (given.type != narrow) require_type(name, given, wide);
  Buffer<Wide> values(count_elements(given.sizes), context.memory);
  if (given.type == wide) {
    std::copy_n(static_cast<const Wide*>(given.data), values.size(), values.begin());
  } else {
    std::copy_n(static_cast<const Narrow*>(given.data), values.size(), values.begin());
  }
  return values;
}

// The y of a layer.
struct Result {
  void* data;
  ElementType type;
  std::size_t rank;
  std::array<std::int32_t, kMaxRank> sizes;
  Buffer<std::byte> memory;  // Empty for an output of the program.

  [[nodiscard]] Tensor view() const { return {data, type, std::span(sizes).first(rank)}; }
};

class Interpreter {
 public:
  Interpreter(const Program& program, ConstantBytes constants, Arguments& arguments,
              const Context& context)
      : program_(program),
        constants_(constants),
        arguments_(arguments),
        context_(context),
        results_(context.memory) {
    results_.reserve(program.layers.size());  // Views of the results must stay valid.
  }

  void run_layer(const Layer& layer) {
    const Tensor x = tensor(layer.x);
    require(!x.sizes.empty() && x.sizes.size() <= kMaxRank, "linear: x must have from 1 to ",
            kMaxRank, " dimensions, got ", x.sizes.size());
    const std::int64_t columns = x.sizes.back();
    LinearCall call{
        .x = {x.data, layer.type, count_elements(x.sizes.first(x.sizes.size() - 1)), columns,
              /*row_stride=*/columns},
        .weight = weight_of(layer, tensor(layer.weight)),
        .type = layer.type,
        .epilogue = {.bias = floats("the bias", layer.bias, layer.type, layer.layout.info.n),
                     .activation = layer.activation,
                     .output_scale = layer.output_scale},
        .returns_codes = layer.returns_codes};
    check_operands("linear", call.x, call.weight, context_);  // Before y is sized by them.
    if (layer.rule == Rule::kScheme) {
      require_type("x", x, element_type(layer.type));
      Gemm gemm{call.x, call.weight, add_result(layer, x), {.epilogue = call.epilogue}};
      if (const void* const weight =
              floats("the norm's weight", layer.norm_weight, layer.type, columns)) {
        gemm.options.prologue.norm = {weight, layer.norm_epsilon};
      }
      gemm.options.epilogue.residual =
          floats("the residual", layer.residual, layer.type,
                 call.x.rows * output_columns(layer.layout, gemm.options));
      return run(gemm, context_);
    }

    if (x.type == ElementType::kInt8) {
      call.x_codes = static_cast<const std::int8_t*>(x.data);
    } else {
      require(x.type <= ElementType::kBFloat16, "linear: x must be floats or int8, got ", x.type);
      call.x.type = static_cast<FloatType>(x.type);
    }
    call.y = add_result(layer, x);
    if (layer.scales == kNoTensor) return linear(call, context_);
    const auto scales =
        widen<double, float>("the scales of x", tensor(layer.scales), ElementType::kFloat64,
                             ElementType::kFloat32, context_);
    const auto zero_points =
        widen<std::int64_t, std::int32_t>("the zero points of x", tensor(layer.zero_points),
                                          ElementType::kInt64, ElementType::kInt32, context_);
    call.x_scales = {scales, zero_points};
    linear(call, context_);
  }

 private:
  [[nodiscard]] Tensor tensor(TensorIndex index) const {
    if (index < program_.inputs) return arguments_.input(index);
    if (index >= program_.first_result()) return results_[index - program_.first_result()].view();
    return tensor_of(program_, constants_, index - program_.inputs);
  }

  // The data of an optional operand, which must have `count` elements.
  [[nodiscard]] const void* floats(std::string_view name, TensorIndex index, FloatType type,
                                   std::int64_t count) const {
    if (index == kNoTensor) return nullptr;
    const Tensor given = tensor(index);
    require_type(name, given, element_type(type));
    const std::int64_t found = count_elements(given.sizes);
    require(found == count, "linear: ", name, " must have ", count, " elements, got ", found);
    return given.data;
  }

  // Returns the memory for the layer's y.
  void* add_result(const Layer& layer, const Tensor& x) {
    const auto output =
        std::ranges::find(program_.outputs, program_.first_result() + results_.size());
    Result& y = results_.emplace_back();
    y.type = layer.returns_codes ? ElementType::kInt8 : element_type(layer.type);
    y.rank = x.sizes.size();
    std::ranges::copy(x.sizes, y.sizes.begin());
    y.sizes[y.rank - 1] =
        static_cast<std::int32_t>(output_columns(layer.layout.info.n, layer.activation));
    if (output != program_.outputs.end()) {
      return y.data = arguments_.output(output - program_.outputs.begin(), y.type, y.view().sizes);
    }
    y.memory = {count_elements(y.view().sizes) * size_of(y.type), context_.memory};
    return y.data = y.memory.data();
  }

  const Program& program_;
  ConstantBytes constants_;
  Arguments& arguments_;
  const Context& context_;
  std::pmr::vector<Result> results_;
};

}  // namespace

void check_constants(const Program& program, ConstantBytes constants) {
  require(constants.size() == program.constants.size(), "program: needs ", program.constants.size(),
          " constants, got ", constants.size());
  for (std::size_t i = 0; i < constants.size(); ++i) {
    const Constant& constant = program.constants[i];
    require(constants[i].size() == constant.bytes, "program: the constant ", Quoted{constant.key},
            " must have ", constant.bytes, " bytes, got ", constants[i].size());
    require(reinterpret_cast<std::uintptr_t>(constants[i].data()) % size_of(constant.type) == 0,
            "program: the constant ", Quoted{constant.key}, " must be aligned for ", constant.type,
            ", got an address that is not");
  }
  for (const Layer& layer : program.layers) {
    if (layer.weight < program.inputs || layer.weight >= program.first_result()) continue;
    const PackedView weight =
        weight_of(layer, tensor_of(program, constants, layer.weight - program.inputs));
    check_packed("program", weight);
    cpu::read_column_tables("program", weight);
  }
}

void interpret(const Program& program, ConstantBytes constants, Arguments& arguments,
               const Context& context) {
  Interpreter interpreter(program, constants, arguments, context);
  for (const Layer& layer : program.layers) interpreter.run_layer(layer);
}

}  // namespace needlefish::edge
