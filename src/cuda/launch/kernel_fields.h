// The fields of the structs that kernels take as template arguments. Each struct has one list, from
// which come both its text in a kernel's source and its key among loaded kernels.
#pragma once

#include <string_view>
#include <tuple>
#include <type_traits>

#include "layout/arguments.h"

namespace needlefish::cuda {

template <class Struct>
struct Fields;

// The structured binding does not compile unless the list has as many names as the struct has
// fields. The kernel's source does not compile unless they are the right names, in order.
#define NEEDLEFISH_FIELDS(Struct, ...)                       \
  template <>                                                \
  struct Fields<layout::Struct> {                            \
    static constexpr std::string_view kStruct = #Struct;     \
    static constexpr std::string_view kNames = #__VA_ARGS__; \
    static auto values(const layout::Struct& whole) {        \
      const auto& [__VA_ARGS__] = whole;                     \
      return std::tuple(__VA_ARGS__);                        \
    }                                                        \
  }

NEEDLEFISH_FIELDS(RecordFormat, code, scale, zero_point, slots, is_sparse, order, squeezed_bits,
                  has_minimums, multiplier_bits, table);
NEEDLEFISH_FIELDS(Operands, x, format, token_parameters, fast_accum, y, activation, y_alignment,
                  x_is_pruned, is_grouped, quantizes_y, follows_norm, adds_residual);
NEEDLEFISH_FIELDS(Tiling, loop, tokens, width, slices, cluster, blocks_per_sm, stages,
                  staged_tokens, strip_warps, swaps, folds, multicast, shares_strip);
NEEDLEFISH_FIELDS(Quantizer, source, code, parameters, is_static, widens, is_regular, squared_relu,
                  pruning, unpacks, gathers, normalizes);

#undef NEEDLEFISH_FIELDS

// A value that can be ordered, and that differs whenever any field does.
template <class Value>
auto key_of(const Value& value) {
  if constexpr (std::is_class_v<Value>) {
    return std::apply([](const auto&... fields) { return std::tuple(key_of(fields)...); },
                      Fields<Value>::values(value));
  } else {
    return value;
  }
}

}  // namespace needlefish::cuda
