// The back end's entry points for running a layer, or a layer of experts.
#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/errors.h"
#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "cpu/schedule.h"

namespace needlefish::cpu {

void linear(const LinearCall& call, const Context& context, std::string_view instruction_set) {
  run_together({&call, 1}, find_instruction_set(instruction_set), context);
}

void grouped_linear(const GroupedCall& call, const Context& context,
                    std::string_view instruction_set) {
  const MatrixView& x = call.x;
  const std::int64_t n = call.experts.layout.info.n;
  const std::int64_t element_size = size_of(x.type);
  const std::int64_t y_row_size = output_columns(n, call.activation) * element_size;
  auto* const y = static_cast<std::byte*>(call.y);
  const auto* const bias = static_cast<const std::byte*>(call.bias);
  const std::int64_t experts = call.experts.size();
  const std::size_t stride = expert_stride(call.experts.layout);
  PackedView weight = call.experts[0];

  std::vector<LinearCall> calls;
  std::int64_t begin = 0;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const std::int64_t end = call.offsets[expert];
    require(end >= begin && end <= x.rows,
            "grouped_linear: offsets must not decrease, and must lie within x's ", x.rows,
            " rows, got ", end, " after ", begin, " for expert ", expert);
    if (end == begin) continue;
    MatrixView rows = x;
    if (x.data != nullptr)
      rows.data = static_cast<const std::byte*>(x.data) + begin * x.row_stride * element_size;
    rows.rows = end - begin;
    weight.bytes = call.experts.bytes.subspan(expert * stride, weight.bytes.size());
    calls.push_back({rows, weight, bias == nullptr ? nullptr : bias + expert * n * element_size,
                     call.activation, y + begin * y_row_size});
    if (ActivationView given = call.quantized_x; given.codes != nullptr) {
      given.codes += begin * x.columns;
      given.scales +=
          scale_index(begin, 0, activation_groups(weight.layout.info), given.scale_pitch);
      if (given.zero_points != nullptr) given.zero_points += begin;
      calls.back().quantized_x = given;
    }
    begin = end;
  }
  run_together(calls, find_instruction_set(instruction_set), context);
  std::fill(y + begin * y_row_size, y + x.rows * y_row_size, std::byte{0});
}

}  // namespace needlefish::cpu
