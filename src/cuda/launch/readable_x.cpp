#include "cuda/launch/readable_x.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "cuda/launch/kernel_fields.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launcher.h"
#include "cuda/runtime/module.h"

namespace needlefish::cuda {
namespace {

using layout::ceil_div;
using layout::kPrepareVector;
using layout::round_up;
using layout::TokenParameters;

static_assert(kMaxQuantizedInputs <= std::int64_t{layout::kMostHeldVectors} * kPrepareVector);

std::int64_t scales_bytes(const Product& product) {
  const bool has_groups = product.operands.token_parameters == TokenParameters::kScaleForEachRecord;
  return layout::x_tails_pitch(product.rows.m) * std::int64_t{sizeof(float)} *
         (has_groups ? product.arguments.strip_records : 1);
}

// The distance between two of a caller's scales that are so many tokens and groups apart.
int scale_step(const Product& product, int tokens, int groups, std::int64_t scale_pitch) {
  const bool has_groups = product.quantizer.parameters == TokenParameters::kScaleForEachRecord;
  const int row_groups = has_groups ? ceil_div(product.rows.k, layout::kRecordInputs) : 1;
  return static_cast<int>(scale_index(tokens, groups, row_groups, scale_pitch));
}

// Whether the caller's scales lie as the main loops read them.
bool has_readable_scales(const Product& product) {
  if (product.operands.token_parameters != TokenParameters::kScaleForEachRecord) return true;
  return product.given.scale_pitch == layout::x_tails_pitch(product.rows.m) &&
         rows_are_aligned(product.given.scales, 0, 16);
}

layout::Quantizer quantizer_of(const Product& product, bool is_regular, bool compresses) {
  layout::Quantizer quantizer = product.quantizer;
  quantizer.is_regular = is_regular;
  if (compresses) quantizer.pruning = layout::Pruning::kCompresses;
  return quantizer;
}

void launch_prepare(const layout::SourceRows& rows, std::byte* prepared, std::int64_t pitch,
                    const Architecture& architecture, const Context& context) {
  // Giving each row a block is faster once there are rows for most SMs.
  constexpr int kMostRowBytes = 96 * 1024;
  const int row_bytes = rows.k * 2;
  const bool through_shared = rows.source_column != nullptr && rows.m >= 64 &&
                              row_bytes <= kMostRowBytes && has_whole_loads(rows, 2, 16);
  layout::PrepareArguments arguments{rows, reinterpret_cast<layout::u8*>(prepared), pitch,
                                     through_shared};
  static KernelTable<int> kernels;
  CUkernel kernel = kernels.find_or_load(
      context.device, [&] { return load_kernel(prepare_source(architecture), kMostRowBytes); });
  const auto blocks =
      ceil_div<std::int64_t>(std::int64_t{rows.m} * rows.vectors, layout::kHelperThreads);
  std::array<void*, 1> parameters{&arguments};
  launch(kernel,
         {.blocks = through_shared ? rows.m : blocks,
          .threads = layout::kHelperThreads,
          .shared_bytes = through_shared ? row_bytes : 0},
         parameters.data(), architecture, context);
}

// A few rows are done soonest by many threads, and many rows by threads that hold all they can.
int row_threads(const layout::SourceRows& rows) {
  constexpr int kMostSpreadThreads = 256;
  constexpr int kMostSpreadRows = 1024;
  const int fewest = ceil_div(rows.vectors, layout::kHeldVectors);
  const int spread = rows.m <= kMostSpreadRows ? std::min(rows.vectors, kMostSpreadThreads) : 0;
  return round_up(std::max(fewest, spread), layout::kLanes);
}

// The main loop should start beside the quantiser. Very few rows leave it enough SMs anyway, and
// very many gain more from a large L1.
Carveout quantizer_carveout(int rows, const Architecture& architecture) {
  const bool overlaps = architecture.overlaps_launches() && rows > 8 && rows <= 512;
  return overlaps ? Carveout::kMostShared : Carveout::kDefault;
}

// Whether x and its codes together fill the part of L2 that an SM can use. The main loop would then
// push x out anyway, before another layer could read it.
bool crowds_l2(const layout::SourceRows& rows) {
  constexpr std::int64_t kUsableL2Bytes = 24 << 20;
  constexpr int kBytesOfValueAndCode = 3;
  return std::int64_t{rows.m} * rows.k * kBytesOfValueAndCode >= kUsableL2Bytes;
}

// Whether x and any norm can be read as whole, aligned vectors, in their own order.
bool has_regular_rows(const layout::SourceRows& rows, int element_bytes, layout::Norm norm) {
  return rows.source_column == nullptr &&
         has_whole_loads(rows, element_bytes, kPrepareVector * element_bytes) &&
         rows_are_aligned(norm.weight, 0, 16);
}

void launch_normalize(const Product& product, std::byte* normalized, std::int64_t pitch,
                      const Architecture& architecture, const Context& context) {
  const layout::SourceRows& rows = product.rows;
  const layout::Element x = product.operands.x;
  const bool is_regular = has_regular_rows(rows, bytes_of(x), product.norm);
  auto key = std::tuple(context.device, x, is_regular);
  static KernelTable<decltype(key)> kernels;
  CUkernel kernel = kernels.find_or_load(
      key, [&] { return load_kernel(normalize_source(x, is_regular, architecture), 0); });
  layout::PrepareArguments arguments{.rows = rows,
                                     .prepared = reinterpret_cast<layout::u8*>(normalized),
                                     .pitch = pitch,
                                     .norm = product.norm};
  std::array<void*, 1> parameters{&arguments};
  launch(kernel, {rows.m, row_threads(rows)}, parameters.data(), architecture, context);
}

void launch_quantizer(layout::QuantizeArguments arguments, const Product& product,
                      const Architecture& architecture, const Context& context) {
  const layout::SourceRows& rows = arguments.rows;
  const int element_bytes = product.given.codes != nullptr ? 1 : 2;
  const bool is_regular = has_regular_rows(rows, element_bytes, product.norm) &&
                          rows_are_aligned(arguments.codes, arguments.pitch, kPrepareVector);
  const layout::Quantizer quantizer =
      quantizer_of(product, is_regular, /*compresses=*/arguments.metadata != nullptr);
  arguments.static_scale = product.static_scale;
  arguments.routes = product.routes;
  arguments.norm = product.norm;
  arguments.streams_x = !quantizer.gathers && crowds_l2(rows);

  const Carveout carveout = quantizer_carveout(rows.m, architecture);
  auto key = std::tuple(context.device, key_of(quantizer), carveout);
  static KernelTable<decltype(key)> kernels;
  CUkernel kernel = kernels.find_or_load(
      key, [&] { return load_kernel(quantize_source(quantizer, architecture), 0, carveout); });
  std::array<void*, 1> parameters{&arguments};
  launch(kernel, {rows.m, row_threads(rows)}, parameters.data(), architecture, context);
}

}  // namespace

bool has_whole_loads(const layout::SourceRows& rows, int element_bytes, int bytes) {
  return rows.column_stride == 1 && rows.k * element_bytes % bytes == 0 &&
         rows_are_aligned(rows.x, rows.row_stride * element_bytes, bytes);
}

std::int64_t pitch_for(std::int64_t row_bytes) {
  return round_up<std::int64_t>(row_bytes,
                                row_bytes > layout::kLineBytes ? layout::kLineBytes : 16);
}

ReadableX::ReadableX(const Product& product, bool compresses)
    : is_compressed(compresses),
      columns(compresses ? std::int64_t{product.arguments.strip_records} * layout::kRecordInputs / 2
                         : product.arguments.k) {
  const layout::SourceRows& rows = product.rows;
  const TokenParameters parameters = product.operands.token_parameters;
  const int element_bytes = bytes_of(product.operands.x);
  const std::int64_t row_bytes = round_up<std::int64_t>(columns, kPrepareVector) * element_bytes;
  const bool has_its_values =
      (parameters == TokenParameters::kNone && !product.operands.follows_norm) ||
      (product.given.codes != nullptr && element_bytes == 1 && !product.quantizer.unpacks &&
       has_readable_scales(product));
  if (has_its_values && rows.source_column == nullptr && has_whole_loads(rows, element_bytes, 16) &&
      (rows.m == 1 || rows.row_stride >= rows.k)) {
    data = rows.x;
    pitch = rows.m == 1 ? pitch_for(row_bytes) : rows.row_stride * element_bytes;
    scales = product.given.scales;
    tails = reinterpret_cast<const std::byte*>(scales);
    zero_points = product.given.zero_points;
    return;
  }
  pitch = pitch_for(row_bytes);
  scratch_bytes = rows.m * pitch;
  if (parameters != TokenParameters::kNone) {
    const bool has_zero_points =
        product.quantizer.parameters == TokenParameters::kScaleAndZeroPoint;
    scratch_bytes += (has_zero_points ? 2 : 1) * scales_bytes(product);
  }
  if (compresses) {
    scratch_bytes += std::int64_t{product.arguments.strip_records} * layout::x_tails_pitch(rows.m) *
                     layout::kTokenMetadataBytes;
  }
}

void ReadableX::make(const Product& product, std::byte* scratch, const Architecture& architecture,
                     const Context& context) {
  const layout::SourceRows& rows = product.rows;
  data = scratch;
  if (product.operands.follows_norm) {
    launch_normalize(product, scratch, pitch, architecture, context);
    return;
  }
  if (product.operands.token_parameters == TokenParameters::kNone) {
    launch_prepare(rows, scratch, pitch, architecture, context);
    return;
  }
  std::byte* const parameters = scratch + rows.m * pitch;
  // Zero points or sparsity metadata follow the scales. No scheme has both.
  std::byte* const after_scales = parameters + scales_bytes(product);
  const layout::QuantizeArguments arguments{
      .rows = rows,
      .given_scales = product.given.scales,
      .given_token_step = scale_step(product, 1, 0, product.given.scale_pitch),
      .given_group_step = scale_step(product, 0, 1, product.given.scale_pitch),
      .given_zero_points = product.given.zero_points,
      .codes = reinterpret_cast<layout::u8*>(scratch),
      .pitch = pitch,
      .scales = reinterpret_cast<float*>(parameters),
      .token_step = 1,
      .group_step = layout::x_tails_pitch(rows.m),
      .zero_points = reinterpret_cast<int*>(after_scales),
      .metadata = is_compressed ? reinterpret_cast<layout::u8*>(after_scales) : nullptr};
  launch_quantizer(arguments, product, architecture, context);
  scales = arguments.scales;
  tails = is_compressed ? after_scales : parameters;
  zero_points = arguments.zero_points;
}

std::vector<KernelSource> ReadableX::possible_kernels(const Product& product, bool compresses,
                                                      const Architecture& architecture) {
  if (product.operands.follows_norm) {
    return {normalize_source(product.operands.x, /*is_regular=*/true, architecture),
            normalize_source(product.operands.x, /*is_regular=*/false, architecture)};
  }
  if (product.operands.token_parameters == TokenParameters::kNone)
    return {prepare_source(architecture)};
  return {quantize_source(quantizer_of(product, /*is_regular=*/true, compresses), architecture),
          quantize_source(quantizer_of(product, /*is_regular=*/false, compresses), architecture)};
}

void quantize_into(const ActivationBuffers& out, const MatrixView& x, const PackedView& weight,
                   const Architecture& architecture, const Context& context) {
  Product product = product_of(Gemm{.x = x, .weight = weight});
  product.quantizer.widens = false;
  const layout::SourceRows rows = rows_in_order(x);
  launch_quantizer({.rows = rows,
                    .codes = out.codes,
                    .pitch = rows.k,
                    .scales = out.scales,
                    .token_step = scale_step(product, 1, 0, out.scale_pitch),
                    .group_step = scale_step(product, 0, 1, out.scale_pitch),
                    .zero_points = out.zero_points},
                   product, architecture, context);
}

}  // namespace needlefish::cuda
