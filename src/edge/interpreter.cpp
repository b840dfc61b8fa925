#include "edge/interpreter.h"

#include <algorithm>

#include "api/checks.h"
#include "api/run.h"
#include "core/errors.h"
#include "cpu/packed_layout.h"
#include "edge/linear.h"
#include "edge/tensors.h"

namespace needlefish::edge {
namespace {

// Its y has memory.
void run_layer(const Layer& layer, const Tensors& tensors, LinearCall call,
               const Context& context) {
  if (layer.rule == Rule::kScheme) {
    Gemm gemm{call.x, call.weight, call.y, {.epilogue = call.epilogue}};
    if (layer.norm_weight != kNoTensor) {
      gemm.options.prologue.norm = {tensors[layer.norm_weight].data, layer.norm_epsilon};
    }
    gemm.options.epilogue.residual = tensors[layer.residual].data;
    return run(gemm, context);
  }

  const Tensor x = tensors[layer.x];
  if (x.type == ElementType::kInt8) {
    call.x_codes = static_cast<const std::int8_t*>(x.data);
  } else {
    call.x.type = static_cast<FloatType>(x.type);
  }
  if (layer.scales == kNoTensor) return linear(call, context);
  const WideScales given = tensors.scales_of(layer);
  call.x_scales = given.view();
  linear(call, context);
}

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
    if (!program.is_constant(layer.weight)) continue;
    const PackedView weight =
        weight_of(layer, tensor_of(program, constants, layer.weight - program.inputs));
    check_packed("program", weight);
    if (layer.layout.family == DeviceFamily::kCpu) cpu::read_column_tables("program", weight);
  }
}

void interpret(const Program& program, ConstantBytes constants, Arguments& arguments,
               const Context& context) {
  Tensors tensors(program, constants, arguments, context.memory);
  for (std::size_t index = 0; index < program.layers.size(); ++index) {
    const Layer& layer = program.layers[index];
    const std::int64_t columns = layer.layout.info.k;
    Result& y = tensors.add_result();
    LinearCall call{
        .x = {tensors[layer.x].data, layer.type, y.rows, columns, /*row_stride=*/columns},
        .weight = weight_of(layer, tensors[layer.weight]),
        .type = layer.type,
        .epilogue = {.bias = tensors[layer.bias].data,
                     .activation = layer.activation,
                     .output_scale = layer.output_scale},
        .returns_codes = layer.returns_codes};
    check_operands("linear", call.x, call.weight, context);  // Before y gets memory by them.
    const auto output = std::ranges::find(program.outputs, program.first_result() + index);
    if (output == program.outputs.end()) {
      y.memory = {static_cast<std::int64_t>(count_bytes(y.view())), context.memory};
      y.data = y.memory.data();
    } else {
      y.data = arguments.output(output - program.outputs.begin(), y.type, y.view().sizes);
    }
    call.y = y.data;
    run_layer(layer, tensors, call, context);
  }
}

}  // namespace needlefish::edge
