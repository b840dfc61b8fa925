#include "cuda/kernel_text.h"

#include <array>

#include "core/errors.h"

namespace needlefish::cuda {
namespace {

const char* spelling(layout::Code code) {
  constexpr std::array kNames{"kInt4",       "kInt8",      "kFp4",      "kFp8",
                              "kInt4ToInt8", "kInt4ToFp8", "kInt8Tile", "kFp8Tile"};
  return kNames.at(static_cast<std::size_t>(code));
}

const char* spelling(layout::Element element) {
  constexpr std::array kNames{"kNone",       "kFloat16",    "kBFloat16", "kFloat32",
                              "kFloat8E4M3", "kFloat8E8M0", "kUInt8",    "kInt8"};
  return kNames.at(static_cast<std::size_t>(element));
}

const char* spelling(layout::Activation activation) {
  constexpr std::array kNames{"kNone",   "kRelu",  "kSilu",      "kGelu",
                              "kSwiglu", "kGeglu", "kGegluTanh", "kSwigluClamped"};
  return kNames.at(static_cast<std::size_t>(activation));
}

const char* spelling(layout::TokenTerms terms) {
  constexpr std::array kNames{"kNone", "kScale", "kScaleAndZeroPoint", "kScaleForEachRecord"};
  return kNames.at(static_cast<std::size_t>(terms));
}

const char* spelling(layout::TokenCode code) {
  constexpr std::array kNames{"kNone", "kInt4", "kInt8", "kFp8"};
  return kNames.at(static_cast<std::size_t>(code));
}

const char* spelling(layout::Scaling scaling) {
  constexpr std::array kNames{"kNone", "kInWeights", "kOnSums", "kByStrip"};
  return kNames.at(static_cast<std::size_t>(scaling));
}

const char* spelling(layout::Pruning pruning) {
  constexpr std::array kNames{"kNone", "kZeroes", "kCompresses"};
  return kNames.at(static_cast<std::size_t>(pruning));
}

const char* spelling(layout::Order order) {
  constexpr std::array kNames{"kNative", "kMarlin", "kRows"};
  return kNames.at(static_cast<std::size_t>(order));
}

const char* spelling(bool value) { return value ? "true" : "false"; }

std::string operands_text(const layout::Operands& operands) {
  const layout::RecordFormat& format = operands.format;
  // clang-format off
  return concatenate(
      "constexpr Operands kOperands{.x = Element::", spelling(operands.x),
      ", .format = {.code = Code::", spelling(format.code),
      ", .scale = Element::", spelling(format.scale),
      ", .zero_point = Element::", spelling(format.zero_point), ", .slots = ", format.slots,
      ", .is_sparse = ", spelling(format.is_sparse), ", .order = Order::", spelling(format.order),
      "}, .token_terms = TokenTerms::", spelling(operands.token_terms),
      ", .fast_accum = ", spelling(operands.fast_accum), ", .y = Element::", spelling(operands.y),
      ", .activation = Activation::", spelling(operands.activation),
      ", .y_alignment = ", operands.y_alignment,
      ", .x_is_pruned = ", spelling(operands.x_is_pruned),
      ", .is_grouped = ", spelling(operands.is_grouped),
      ", .quantizes_y = ", spelling(operands.quantizes_y), "};\n");
  // clang-format on
}

struct LoopText {
  const char* enumerator;
  const char* header;
  const char* entry;
  const char* more_parameters;
  const char* more_arguments;
};

constexpr std::array kLoops{
    LoopText{"SmallM", "loops/mma/small_m_loop", "needlefish_small_m", "", ""},
    LoopText{"Wgmma", "loops/wgmma/wgmma_loop", "needlefish_wgmma",
             ", const __grid_constant__ Source<kOperands>::Maps maps", ", maps"},
    LoopText{"Mma", "loops/mma/mma_loop", "needlefish_mma", "", ""},
};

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
  const LoopText& loop = kLoops.at(static_cast<std::size_t>(tiling.loop));
  // clang-format off
  return {loop.entry, concatenate(
      "#include \"kernels/", loop.header, ".cuh\"\n"
      "using namespace needlefish::kernels;\n",
      operands_text(operands),
      "constexpr Tiling kTiling{.loop = MainLoop::k", loop.enumerator, ", .tokens = ", tiling.tokens,
          ", .width = ", tiling.width, ", .slices = ", tiling.slices,
          ", .cluster = ", tiling.cluster, ", .blocks_per_sm = ", tiling.blocks_per_sm,
          ", .stages = ", tiling.stages, ", .staged_tokens = ", tiling.staged_tokens,
          ", .token_warps = ", tiling.token_warps,
          ", .swaps = ", spelling(tiling.swaps), ", .folds = ", spelling(tiling.folds),
          ", .sharers = ", tiling.sharers, "};\n"
      "extern \"C\" __global__ void __launch_bounds__(", block_threads(tiling, operands), ", ",
          tiling.blocks_per_sm, ")\n",
      loop.entry, "(const __grid_constant__ LinearArguments args", loop.more_parameters, ") {\n"
      "  ", loop.enumerator, "Loop<kOperands, kTiling>::run(args",
          loop.more_arguments, ");\n"
      "}\n"), compiler_target(architecture)};
  // clang-format on
}

KernelSource add_parts_source(const layout::Operands& operands, layout::Scaling scaling,
                              const Architecture& architecture) {
  return {"needlefish_add_parts",
          concatenate("#include \"kernels/epilogue/add_parts.cuh\"\n"
                      "using namespace needlefish::kernels;\n",
                      operands_text(operands),
                      "extern \"C\" __global__ void __launch_bounds__(kHelperThreads)\n"
                      "needlefish_add_parts(const __grid_constant__ LinearArguments args) {\n"
                      "  add_parts<kOperands, Scaling::",
                      spelling(scaling),
                      ">(args);\n"
                      "}\n"),
          compiler_target(architecture)};
}

KernelSource quantize_source(const layout::Quantizer& quantizer, const Architecture& architecture) {
  // clang-format off
  return {"needlefish_quantize", concatenate(
      "#include \"kernels/prologue/quantize.cuh\"\n"
      "using namespace needlefish::kernels;\n"
      "constexpr Quantizer kQuantizer{.source = Element::", spelling(quantizer.source),
          ", .code = TokenCode::", spelling(quantizer.code),
          ", .terms = TokenTerms::", spelling(quantizer.terms),
          ", .is_static = ", spelling(quantizer.is_static), ", .widens = ", spelling(quantizer.widens),
          ", .is_regular = ", spelling(quantizer.is_regular),
          ", .squared_relu = ", spelling(quantizer.squared_relu),
          ", .pruning = Pruning::", spelling(quantizer.pruning),
          ", .unpacks = ", spelling(quantizer.unpacks),
          ", .gathers = ", spelling(quantizer.gathers), "};\n"
      "extern \"C\" __global__ void __launch_bounds__(kMostQuantizerThreads)\n"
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

KernelSource route_source(const Architecture& architecture) {
  return routing_source("route", "", layout::kRouterThreads, architecture);
}

KernelSource gather_source(bool is_regular, const Architecture& architecture) {
  return routing_source("gather", concatenate("<", spelling(is_regular), ">"),
                        layout::kHelperThreads, architecture);
}

KernelSource combine_source(const layout::Operands& last_layer, const Architecture& architecture) {
  const int columns = last_layer.y_alignment == 16 ? layout::kPrepareVector : 1;
  return routing_source("combine",
                        concatenate("<Element::", spelling(last_layer.y), ", ", columns, ">"),
                        layout::kHelperThreads, architecture);
}

}  // namespace needlefish::cuda
