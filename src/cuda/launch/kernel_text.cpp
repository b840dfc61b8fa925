#include "cuda/launch/kernel_text.h"

#include <algorithm>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/errors.h"
#include "cuda/launch/kernel_fields.h"
#include "needlefish/elements.h"

namespace needlefish::cuda {
namespace {

template <class Struct>
std::string initializer(const Struct& whole);

// A C++ expression for a value whose type is spelled `type`. An enumerator is written as its
// number, so a new one needs no name here.
template <class Value>
std::string expression(std::string_view type, const Value& value) {
  if constexpr (std::is_class_v<Value>) {
    return initializer(value);
  } else if constexpr (std::is_enum_v<Value>) {
    return concatenate(type, "(", static_cast<int>(value), ")");
  } else if constexpr (std::is_same_v<Value, bool>) {
    return value ? "true" : "false";
  } else {
    return std::to_string(value);
  }
}

// The braces that initialise every field by name.
template <class Struct>
std::string initializer(const Struct& whole) {
  std::string text;
  std::string_view names = Fields<Struct>::kNames;
  const auto append = [&](const auto& value) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.find_first_not_of(", ", name.size()), names.size()));
    const std::string type = concatenate("decltype(", Fields<Struct>::kStruct, "::", name, ")");
    text += concatenate(text.empty() ? "{." : ", .", name, " = ", expression(type, value));
  };
  std::apply([&](const auto&... values) { (append(values), ...); }, Fields<Struct>::values(whole));
  return text + "}";
}

// The definition of a constant that is named after its type, as kTiling is.
template <class Struct>
std::string constant(const Struct& whole) {
  constexpr std::string_view kType = Fields<Struct>::kStruct;
  return concatenate("constexpr ", kType, " k", kType, initializer(whole), ";\n");
}

// The definition of a format's table, if it has one. Hexadecimal keeps each value exact.
std::string table_of(const layout::RecordFormat& format) {
  if (format.code != layout::Code::kTable) return "";
  std::ostringstream values;
  values.imbue(std::locale::classic());
  for (const float value : traits_of(kWeightElements.at(format.table)).values) {
    values << std::hexfloat << value << "f, ";
  }
  return concatenate("template <> struct needlefish::kernels::Table<", int{format.table},
                     "> { static constexpr float kValues[16] = {", values.str(), "}; };\n");
}

struct LoopText {
  const char* type;
  const char* header;
  const char* entry;
  const char* more_parameters = "";
  const char* more_arguments = "";
};

LoopText text_of(layout::MainLoop loop) {
  switch (loop) {
    case layout::MainLoop::kSmallM:
      return {"SmallMLoop", "loops/mma/small_m_loop", "needlefish_small_m"};
    case layout::MainLoop::kWgmma:
      return {"WgmmaLoop", "loops/wgmma/wgmma_loop", "needlefish_wgmma",
              ", const __grid_constant__ Source<kOperands>::Maps maps", ", maps"};
    case layout::MainLoop::kMma:
      break;
  }
  return {"MmaLoop", "loops/mma/mma_loop", "needlefish_mma"};
}

KernelSource routing_source(const char* name, const std::string& template_arguments, int threads,
                            const Architecture& architecture) {
  const std::string entry = concatenate("needlefish_", name);
  // clang-format off
  return {entry, concatenate(
      "#include \"kernels/experts/routing.cuh\"\n"
      "using namespace needlefish::kernels;\n"
      "extern \"C\" __global__ void __launch_bounds__(", threads, ")\n",
      entry, "(const __grid_constant__ RoutingArguments args) {\n"
      "  ", name, template_arguments, "(args);\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

}  // namespace

KernelSource linear_source(const layout::Operands& operands, const layout::Tiling& tiling,
                           const Architecture& architecture) {
  const LoopText loop = text_of(tiling.loop);
  // clang-format off
  return {loop.entry, concatenate(
      "#include \"kernels/", loop.header, ".cuh\"\n"
      "using namespace needlefish::kernels;\n",
      table_of(operands.format),
      constant(operands),
      constant(tiling),
      "extern \"C\" __global__ void __launch_bounds__(", block_threads(tiling, operands), ", ",
          tiling.blocks_per_sm, ")\n",
      loop.entry, "(const __grid_constant__ LinearArguments args", loop.more_parameters, ") {\n"
      "  ", loop.type, "<kOperands, kTiling>::run(args",
          loop.more_arguments, ");\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource add_parts_source(const layout::Operands& operands, layout::Scaling scaling,
                              const Architecture& architecture) {
  return {"needlefish_add_parts",
          concatenate("#include \"kernels/epilogue/add_parts.cuh\"\n"
                      "using namespace needlefish::kernels;\n",
                      table_of(operands.format), constant(operands),
                      "extern \"C\" __global__ void __launch_bounds__(kHelperThreads)\n"
                      "needlefish_add_parts(const __grid_constant__ LinearArguments args) {\n"
                      "  add_parts<kOperands, ",
                      expression("Scaling", scaling),
                      ">(args);\n"
                      "}\n"),
          compiler_target(architecture)};
}

KernelSource quantize_source(const layout::Quantizer& quantizer, const Architecture& architecture) {
  // clang-format off
  return {"needlefish_quantize", concatenate(
      "#include \"kernels/prologue/quantize.cuh\"\n"
      "using namespace needlefish::kernels;\n",
      constant(quantizer),
      "extern \"C\" __global__ void __launch_bounds__(kMostRowThreads)\n"
      "needlefish_quantize(const __grid_constant__ QuantizeArguments args) {\n"
      "  RowQuantizer<kQuantizer>::run(args);\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource prepare_source(const Architecture& architecture) {
  return {"needlefish_prepare",
          "#include \"kernels/prologue/prepare.cuh\"\n"
          "using namespace needlefish::kernels;\n"
          "extern \"C\" __global__ void __launch_bounds__(kHelperThreads)\n"
          "needlefish_prepare(const __grid_constant__ PrepareArguments args) { prepare(args); }\n",
          compiler_target(architecture)};
}

KernelSource normalize_source(layout::Element x, bool is_regular,
                              const Architecture& architecture) {
  // clang-format off
  return {"needlefish_normalize", concatenate(
      "#include \"kernels/prologue/norm.cuh\"\n"
      "using namespace needlefish::kernels;\n"
      "extern \"C\" __global__ void __launch_bounds__(kMostRowThreads)\n"
      "needlefish_normalize(const __grid_constant__ PrepareArguments args) {\n"
      "  normalize<", expression("Element", x), ", ", expression("bool", is_regular), ">(args);\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource expand_source(const layout::RecordFormat& format, layout::Element type,
                           const Architecture& architecture) {
  // clang-format off
  return {"needlefish_expand", concatenate(
      "#include \"kernels/expand/expand.cuh\"\n"
      "using namespace needlefish::kernels;\n",
      table_of(format), constant(format),
      "extern \"C\" __global__ void __launch_bounds__(kExpandThreads)\n"
      "needlefish_expand(const __grid_constant__ ExpandArguments args) {\n"
      "  Expander<kRecordFormat, ", expression("Element", type), ">::run(args);\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource embedding_source(layout::RecordFormat format, layout::Element y,
                              const Architecture& architecture) {
  // clang-format off
  return {"needlefish_embedding", concatenate(
      "#include \"kernels/embedding/look_up.cuh\"\n"
      "using namespace needlefish::kernels;\n",
      table_of(format), constant(format),
      "extern \"C\" __global__ void __launch_bounds__(kMostEmbeddingThreads)\n"
      "needlefish_embedding(const __grid_constant__ EmbeddingArguments args) {\n"
      "  look_up<kRecordFormat, ", expression("Element", y), ">(args);\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource route_source(const Architecture& architecture) {
  return routing_source("route", "", layout::kRouterThreads, architecture);
}

KernelSource gather_source(bool is_regular, const Architecture& architecture) {
  return routing_source("gather", concatenate("<", expression("bool", is_regular), ">"),
                        layout::kHelperThreads, architecture);
}

KernelSource combine_source(const layout::Operands& last_layer, const Architecture& architecture) {
  const int columns = last_layer.y_alignment == 16 ? layout::kPrepareVector : 1;
  return routing_source("combine",
                        concatenate("<", expression("Element", last_layer.y), ", ", columns, ">"),
                        layout::kHelperThreads, architecture);
}

}  // namespace needlefish::cuda
