// The back end's entry points for running a layer, or a layer of experts.
#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/errors.h"
#include "core/token_code.h"
#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "cpu/norm.h"
#include "cpu/schedule.h"

namespace needlefish::cpu {
namespace {

// A null pointer stays null.
const void* advance(const void* data, std::int64_t bytes) {
  return data == nullptr ? nullptr : static_cast<const std::byte*>(data) + bytes;
}

// The options of the expert whose rows start at `first_row`.
GemmOptions options_of_expert(const GroupedGemm& call, std::int64_t expert,
                              std::int64_t first_row) {
  const WeightInfo& info = call.experts.layout.info;
  GemmOptions options = call.options;
  // The checks refuse a norm, an output_scale and a residual.
  auto& [quantized_x, norm] = options.prologue;
  auto& [bias, activation, output_scale, residual] = options.epilogue;
  if (options.prologue.has_codes()) {
    quantized_x.codes += first_row * info.k;
    quantized_x.scales +=
        scale_index(first_row, 0, activation_groups(info), quantized_x.scale_pitch);
    if (quantized_x.zero_points != nullptr) quantized_x.zero_points += first_row;
  }
  bias = advance(bias, expert * info.n * size_of(call.x.type));
  return options;
}

}  // namespace

void linear(const Gemm& call, const Context& context, std::string_view instruction_set) {
  Gemm own = call;
  Buffer<std::byte> normalized;
  // An x that will be quantised is normalised in the same pass, by TokenReader.
  if (const auto& norm = call.options.prologue.norm;
      norm && !quantizes_activations(call.weight.layout.info.scheme)) {
    normalized = normalized_copy(call.x, *norm, context);
    own.x = {normalized.data(), call.x.type, call.x.rows, call.x.columns, call.x.columns};
    own.options.prologue.norm.reset();
  }
  run_together({&own, 1}, find_instruction_set(instruction_set), context);
}

void grouped_linear(const GroupedGemm& call, const Context& context,
                    std::string_view instruction_set) {
  const MatrixView& x = call.x;
  const std::int64_t element_size = size_of(x.type);
  const std::int64_t y_row_size = output_columns(call.experts.layout, call.options) * element_size;
  auto* const y = static_cast<std::byte*>(call.y);
  const std::int64_t experts = call.experts.size();
  const std::size_t stride = expert_stride(call.experts.layout);
  PackedView weight = call.experts[0];

  std::vector<Gemm> calls;
  std::int64_t begin = 0;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const std::int64_t end = call.offsets[expert];
    require(end >= begin && end <= x.rows,
            "grouped_linear: offsets must not decrease, and must lie within x's ", x.rows,
            " rows, got ", end, " after ", begin, " for expert ", expert);
    if (end == begin) continue;
    MatrixView rows = x;
    rows.data = advance(x.data, begin * x.row_stride * element_size);
    rows.rows = end - begin;
    weight.bytes = call.experts.bytes.subspan(expert * stride, weight.bytes.size());
    calls.push_back({rows, weight, y + begin * y_row_size, options_of_expert(call, expert, begin)});
    begin = end;
  }
  run_together(calls, find_instruction_set(instruction_set), context);
  std::fill(y + begin * y_row_size, y + x.rows * y_row_size, std::byte{0});
}

}  // namespace needlefish::cpu
