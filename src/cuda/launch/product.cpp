#include "cuda/launch/product.h"

#include <algorithm>

#include "core/errors.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "cuda/launch/launcher.h"
#include "cuda/launch/readable_x.h"
#include "cuda/pack/sections.h"
#include "cuda/runtime/device.h"

namespace needlefish::cuda {
namespace {

using layout::TokenParameters;

// This limit leaves room for a last tile in the 32-bit coordinates of the kernels and TMA.
constexpr std::int64_t kMostRows = std::int64_t{1} << 30;

static_assert(kMaxExperts == layout::kMostExperts);

layout::Activation kernel_activation(Activation activation) {
  // clang-format off
  switch (activation) {
    case Activation::kNone:          break;
    case Activation::kRelu:          return layout::Activation::kRelu;
    case Activation::kSilu:          return layout::Activation::kSilu;
    case Activation::kGelu:          return layout::Activation::kGelu;
    case Activation::kRelu2:         return layout::Activation::kRelu2;
    case Activation::kSwiglu:        return layout::Activation::kSwiglu;
    case Activation::kGeglu:         return layout::Activation::kGeglu;
    case Activation::kGegluTanh:     return layout::Activation::kGegluTanh;
    case Activation::kSwigluClamped: return layout::Activation::kSwigluClamped;
    case Activation::kSwigluLimit10: return layout::Activation::kSwigluLimit10;
  }
  // clang-format on
  return layout::Activation::kNone;
}

layout::Quantizer quantizer_of(const Gemm& call, const Sections& sections) {
  const Scheme& scheme = call.weight.layout.info.scheme;
  const bool is_given = call.options.prologue.has_codes();
  TokenParameters parameters =
      scheme.activation_zero_points ? TokenParameters::kScaleAndZeroPoint : TokenParameters::kScale;
  if (scheme.activation_group_size != 0) parameters = TokenParameters::kScaleForEachRecord;
  return {.source = is_given ? layout::Element::kNone : element_of(scale_type_of(call.x.type)),
          .code = token_code(scheme.activation),
          .parameters = parameters,
          .is_static = scheme.static_activations && !is_given,
          .widens = x_bytes(sections.format.code) == 2,
          .squared_relu = scheme.squared_relu,
          .pruning = sections.prunes_x ? layout::Pruning::kZeroes : layout::Pruning::kNone,
          .normalizes = call.options.prologue.norm.has_value()};
}

template <class T>
const T* section(const PackedView& weight, std::size_t offset) {
  if (weight.bytes.empty()) return nullptr;
  return reinterpret_cast<const T*>(weight.bytes.data() + offset);
}

}  // namespace

layout::SourceRows rows_in_order(const MatrixView& x) {
  require(x.rows <= kMostRows, "linear: on a GPU, x may have at most ", kMostRows, " rows, got ",
          x.rows);
  return {.x = x.data,
          .source_column = nullptr,
          .row_stride = x.rows == 1 ? 0 : x.row_stride,  // The stride of a single row is unused.
          .column_stride = x.column_stride,
          .m = static_cast<int>(x.rows),
          .k = static_cast<int>(x.columns),
          .vectors =
              static_cast<int>(layout::ceil_div<std::int64_t>(x.columns, layout::kPrepareVector))};
}

int alignment_of_rows(const void* y, std::int64_t columns) {
  if (rows_are_aligned(y, 2 * columns, 16)) return 16;
  return rows_are_aligned(y, 2 * columns, 4) ? 4 : 2;
}

Product product_of(const Gemm& call) {
  const auto& [prologue, epilogue, fast_accum] = call.options;
  const auto& [quantized_x, norm] = prologue;
  // The checks refuse an output_scale.
  const auto& [bias, activation, output_scale, residual] = epilogue;
  const PackedView& weight = call.weight;
  const Sections sections(weight.layout);
  const std::int64_t n = weight.layout.info.n;
  MatrixView x = call.x;
  if (prologue.has_codes()) {
    x = {quantized_x.codes, x.type, x.rows, x.columns, x.columns, 1};
  }
  Product product{
      .operands = sections.operands(x.type, fast_accum),
      .arguments = {.records = section<layout::u8>(weight, 0),
                    .channel_scales = section<float>(weight, sections.channel_scales),
                    .channel_extras = section<layout::u32>(weight, sections.channel_extras),
                    .bias = static_cast<const layout::u16*>(bias),
                    .residual = static_cast<const layout::u16*>(residual),
                    .y = static_cast<layout::u16*>(call.y),
                    .m = static_cast<int>(x.rows),
                    .n = static_cast<int>(n),
                    .k = static_cast<int>(sections.positions),
                    .strip_records = static_cast<int>(sections.strip_records)},
      .rows = rows_in_order(x),
      .given = quantized_x,
      .quantizer = quantizer_of(call, sections),
      .static_scale = section<layout::TokenScale>(weight, sections.static_scale)};
  product.operands.activation = kernel_activation(activation);
  const std::int64_t columns = output_columns(n, activation);
  product.operands.y_alignment =
      std::min(alignment_of_rows(call.y, columns), alignment_of_rows(residual, columns));
  product.operands.adds_residual = residual != nullptr;
  if (norm) {
    product.norm = {static_cast<const layout::u16*>(norm->weight), norm->epsilon};
    product.operands.follows_norm = product.operands.token_parameters == TokenParameters::kNone;
  }
  // Nothing says that the caller's own codes are 2:4.
  if (prologue.has_codes()) product.operands.x_is_pruned = false;
  if (sections.has_traits()) {
    product.arguments.strip_traits = section<layout::u32>(weight, sections.strip_traits);
  }
  if (weight.layout.gathers) {
    product.rows.source_column = section<int>(weight, sections.source_columns);
    product.rows.vectors = static_cast<int>(sections.positions / layout::kPrepareVector);
  }
  return product;
}

Product product_of(const GroupedGemm& call) {
  const auto& [layout, bytes] = call.experts;
  Product product = product_of(Gemm{call.x, {layout, bytes}, call.y, call.options});
  product.operands.is_grouped = true;
  product.arguments.experts = {call.offsets, static_cast<int>(call.experts.size()),
                               static_cast<std::int64_t>(expert_stride(layout))};
  product.rows.experts = product.arguments.experts;
  return product;
}

Problem problem_of(const Product& product, int multiprocessors, const Architecture& architecture) {
  const layout::LinearArguments& arguments = product.arguments;
  return {.operands = product.operands,
          .m = arguments.m,
          .n = arguments.n,
          .strip_records = arguments.strip_records,
          .multiprocessors = multiprocessors,
          .architecture = architecture,
          .rows_split_sectors = ReadableX(product, /*compresses=*/false).pitch % 32 != 0,
          .experts = arguments.experts.count};
}

Problem problem_of(const Product& product, const Context& context) {
  Problem problem = problem_of(product, device_info(context.device).multiprocessors,
                               architecture_of(context.device));
  problem.is_invariant = context.batch_invariant;
  return problem;
}

}  // namespace needlefish::cuda
