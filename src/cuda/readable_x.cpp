#include "cuda/readable_x.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/scales.h"
#include "core/token_code.h"
#include "cuda/backend.h"
#include "cuda/kernel_text.h"
#include "cuda/launcher.h"
#include "cuda/runtime/module.h"

namespace needlefish::cuda {
namespace {

using layout::ceil_div;
using layout::kPrepareVector;
using layout::round_up;
using layout::TokenTerms;

static_assert(kMaxQuantizedInputs <= std::int64_t{layout::kMostQuantizerThreads} *
                                         layout::kQuantizerVectors * kPrepareVector);

layout::SourceRows rows_in_order(const MatrixView& x) {
  return {.x = x.data,
          .source_column = nullptr,
          .row_stride = x.rows == 1 ? 0 : x.row_stride,  // Whatever it was, nothing steps by it.
          .column_stride = x.column_stride,
          .m = static_cast<int>(x.rows),
          .k = static_cast<int>(x.columns),
          .vectors = static_cast<int>(ceil_div<std::int64_t>(x.columns, kPrepareVector))};
}

// Of x or, if the caller gave them, its codes.
layout::SourceRows rows_of(const LinearCall& call, const Sections& sections) {
  MatrixView x = call.x;
  if (call.quantized_x.codes != nullptr) {
    x = {call.quantized_x.codes, x.type, x.rows, x.columns, x.columns, 1};
  }
  layout::SourceRows rows = rows_in_order(x);
  if (call.weight.layout.gathers) {
    rows.source_column =
        reinterpret_cast<const int*>(call.weight.bytes.data() + sections.source_columns);
    rows.vectors = static_cast<int>(sections.positions / kPrepareVector);
  }
  return rows;
}

// Whether loads of `bytes` take rows whole, and so never reach past the end of x.
bool has_whole_loads(const layout::SourceRows& rows, int element_bytes, int bytes) {
  return rows.column_stride == 1 && rows.k * element_bytes % bytes == 0 &&
         rows_are_aligned(rows.x, rows.row_stride * element_bytes, bytes);
}

std::int64_t scales_bytes(std::int64_t m, const Sections& sections) {
  const bool has_groups = sections.token_terms == TokenTerms::kScaleForEachRecord;
  return layout::x_tails_pitch(static_cast<int>(m)) * std::int64_t{sizeof(float)} *
         (has_groups ? sections.strip_records : 1);
}

std::int64_t patterns_bytes(int m, const Sections& sections) {
  return sections.strip_records * layout::x_tails_pitch(m) * layout::kTokenPatternBytes;
}

layout::Pruning pruning_of(const Scheme& scheme, bool compresses) {
  if (scheme.sparsity != Sparsity::kActivations) return layout::Pruning::kNone;
  return compresses ? layout::Pruning::kCompresses : layout::Pruning::kZeroes;
}

// What a call decides of its quantiser. The scheme decides the rest.
struct QuantizerUse {
  FloatType x_type;
  bool is_given;  // Whether x is the caller's own codes.
  bool widens;
  bool is_regular;
  bool compresses;
};

layout::Quantizer quantizer_of(const Scheme& scheme, const QuantizerUse& use) {
  TokenTerms terms =
      scheme.activation_zero_points ? TokenTerms::kScaleAndZeroPoint : TokenTerms::kScale;
  if (scheme.activation_group_size != 0) terms = TokenTerms::kScaleForEachRecord;
  return {.source = use.is_given ? layout::Element::kNone : element_of(scale_type_of(use.x_type)),
          .code = token_code(scheme.activation),
          .terms = terms,
          .is_static = scheme.static_activations && !use.is_given,
          .widens = use.widens,
          .is_regular = use.is_regular,
          .squared_relu = scheme.squared_relu,
          .pruning = pruning_of(scheme, use.compresses)};
}

void launch_prepare(const layout::SourceRows& rows, std::byte* prepared, std::int64_t pitch,
                    const Architecture& architecture, const Context& context) {
  // A block for each row pays once there are rows for most SMs.
  constexpr int kMostRowBytes = 96 * 1024;
  const int row_bytes = rows.k * 2;
  const bool through_shared = rows.source_column != nullptr && rows.m >= 64 &&
                              row_bytes <= kMostRowBytes && has_whole_loads(rows, 2, 16);
  layout::PrepareArguments arguments{rows, reinterpret_cast<layout::u8*>(prepared), pitch,
                                     through_shared};
  static FunctionTable<int> functions;
  CUfunction function = functions.find_or_load(
      context.device, [&] { return load_kernel(prepare_source(architecture), kMostRowBytes); });
  const auto blocks =
      ceil_div<std::int64_t>(std::int64_t{rows.m} * rows.vectors, layout::kHelperThreads);
  std::array<void*, 1> parameters{&arguments};
  launch(function,
         {.blocks = through_shared ? rows.m : blocks,
          .threads = layout::kHelperThreads,
          .shared_bytes = through_shared ? row_bytes : 0},
         parameters.data(), architecture, context);
}

// A few rows are done soonest by many threads, and many rows by threads that hold all they can.
int quantizer_threads(const layout::SourceRows& rows) {
  constexpr int kMostSpreadThreads = 256;
  constexpr int kMostSpreadRows = 1024;
  const int fewest = ceil_div(rows.vectors, layout::kQuantizerVectors);
  const int spread = rows.m <= kMostSpreadRows ? std::min(rows.vectors, kMostSpreadThreads) : 0;
  return round_up(std::max(fewest, spread), layout::kLanes);
}

void launch_quantizer(layout::QuantizeArguments arguments, FloatType x_type, bool widens,
                      const PackedView& weight, const Architecture& architecture,
                      const Context& context) {
  const Scheme& scheme = weight.layout.info.scheme;
  const layout::SourceRows& rows = arguments.rows;
  const bool is_given = arguments.given_scales != nullptr;
  const int element_bytes = is_given ? 1 : 2;
  const bool is_regular = rows.source_column == nullptr &&
                          has_whole_loads(rows, element_bytes, kPrepareVector * element_bytes) &&
                          rows_are_aligned(arguments.codes, arguments.pitch, kPrepareVector);
  const layout::Quantizer quantizer =
      quantizer_of(scheme, {.x_type = x_type,
                            .is_given = is_given,
                            .widens = widens,
                            .is_regular = is_regular,
                            .compresses = arguments.patterns != nullptr});
  arguments.static_scale = reinterpret_cast<const layout::TokenScale*>(
      weight.bytes.data() + Sections(weight.layout).static_scale);

  auto key = std::tuple(context.device, quantizer.source, quantizer.code, quantizer.terms,
                        quantizer.is_static, quantizer.widens, quantizer.is_regular,
                        quantizer.squared_relu, quantizer.pruning);
  static FunctionTable<decltype(key)> functions;
  CUfunction function = functions.find_or_load(
      key, [&] { return load_kernel(quantize_source(quantizer, architecture), 0); });
  std::array<void*, 1> parameters{&arguments};
  launch(function, {rows.m, quantizer_threads(rows)}, parameters.data(), architecture, context);
}

}  // namespace

ReadableX::ReadableX(const LinearCall& call, const Sections& sections, bool compresses)
    : is_compressed(compresses),
      columns(compresses ? sections.strip_records * layout::kRecordInputs / 2
                         : sections.positions) {
  const layout::SourceRows rows = rows_of(call, sections);
  const int element_bytes = x_bytes(sections.format.code);
  const std::int64_t row_bytes = round_up<std::int64_t>(columns, kPrepareVector) * element_bytes;
  const bool has_its_type =
      sections.token_terms == TokenTerms::kNone ||
      (call.quantized_x.codes != nullptr && element_bytes == 1 &&
       sections.token_terms != TokenTerms::kScaleForEachRecord);  // Whose scales are transposed.
  if (has_its_type && rows.source_column == nullptr && has_whole_loads(rows, element_bytes, 16) &&
      (rows.m == 1 || rows.row_stride >= rows.k)) {
    data = rows.x;
    pitch = rows.m == 1 ? row_bytes : rows.row_stride * element_bytes;
    scales = call.quantized_x.scales;
    zero_points = call.quantized_x.zero_points;
    return;
  }
  // The copy engine is several times as quick on rows that start at a line.
  pitch =
      round_up<std::int64_t>(row_bytes, row_bytes > layout::kLineBytes ? layout::kLineBytes : 16);
  scratch_bytes = rows.m * pitch;
  if (sections.token_terms != TokenTerms::kNone) {
    const bool has_zero_points = call.weight.layout.info.scheme.activation_zero_points;
    scratch_bytes += (has_zero_points ? 2 : 1) * scales_bytes(rows.m, sections);
  }
  if (compresses) scratch_bytes += patterns_bytes(rows.m, sections);
}

void ReadableX::make(const LinearCall& call, const Sections& sections, std::byte* scratch,
                     const Architecture& architecture, const Context& context) {
  const layout::SourceRows rows = rows_of(call, sections);
  data = scratch;
  if (sections.token_terms == TokenTerms::kNone) {
    launch_prepare(rows, scratch, pitch, architecture, context);
    return;
  }
  std::byte* const terms = scratch + rows.m * pitch;
  // Zero points or patterns: no scheme has both.
  std::byte* const after_scales = terms + scales_bytes(rows.m, sections);
  const bool is_given = call.quantized_x.codes != nullptr;
  const layout::QuantizeArguments arguments{
      .rows = rows,
      .given_scales = is_given ? call.quantized_x.scales : nullptr,
      .given_zero_points = call.quantized_x.zero_points,
      .codes = reinterpret_cast<layout::u8*>(scratch),
      .pitch = pitch,
      .scales = reinterpret_cast<float*>(terms),
      .token_step = 1,
      .group_step = layout::x_tails_pitch(rows.m),
      .zero_points = reinterpret_cast<int*>(after_scales),
      .patterns = is_compressed ? reinterpret_cast<layout::u8*>(after_scales) : nullptr};
  launch_quantizer(arguments, call.x.type, /*widens=*/x_bytes(sections.format.code) == 2,
                   call.weight, architecture, context);
  scales = arguments.scales;
  tails = is_compressed ? after_scales : terms;
  zero_points = arguments.zero_points;
}

std::vector<KernelSource> ReadableX::possible_kernels(const LinearCall& call,
                                                      const Sections& sections, bool compresses,
                                                      const Architecture& architecture) {
  if (sections.token_terms == TokenTerms::kNone) return {prepare_source(architecture)};
  std::vector<KernelSource> kernels;
  for (const bool is_regular : {true, false}) {
    const QuantizerUse use{.x_type = call.x.type,
                           .is_given = call.quantized_x.codes != nullptr,
                           .widens = x_bytes(sections.format.code) == 2,
                           .is_regular = is_regular,
                           .compresses = compresses};
    kernels.push_back(
        quantize_source(quantizer_of(call.weight.layout.info.scheme, use), architecture));
  }
  return kernels;
}

void quantize_activations(const MatrixView& x, const PackedView& weight,
                          const ActivationBuffers& out, const Context& context) {
  const Architecture architecture = architecture_of(context.device);
  const ContextGuard guard(context.device);
  const layout::SourceRows rows = rows_in_order(x);
  const bool has_groups = weight.layout.info.scheme.activation_group_size != 0;
  launch_quantizer({.rows = rows,
                    .codes = out.codes,
                    .pitch = rows.k,
                    .scales = out.scales,
                    .token_step = has_groups ? ceil_div(rows.k, layout::kRecordInputs) : 1,
                    .group_step = 1,
                    .zero_points = out.zero_points},
                   x.type, /*widens=*/false, weight, architecture, context);
}

}  // namespace needlefish::cuda
