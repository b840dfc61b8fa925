// A QuantizedWeight, as the operators take and return it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "needlefish/quantized_weight.h"
#include "torch/arguments.h"

namespace needlefish::binding {

// The fields of the Python class, in order, and their schema as arguments and as a result.
using Fields = std::tuple<std::string, Tensor, Tensor, OptionalTensor, OptionalTensor,
                          OptionalTensor, bool, OptionalTensor, OptionalTensor>;
inline constexpr std::string_view kFieldArguments =
    "str scheme, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? group_index, "
    "Tensor? channel_scales, bool channel_scales_divide, Tensor? input_scale, "
    "Tensor? input_zero_point";
inline constexpr std::string_view kFieldResults =
    "(str, Tensor, Tensor, Tensor?, Tensor?, Tensor?, bool, Tensor?, Tensor?)";

ScalarType scalar_type_of(ScaleType type);

// That it is a contiguous vector or matrix of `type`, in host memory.
void check_array(std::string_view operation, std::string_view name, const Tensor& tensor,
                 ScalarType type, std::int64_t dimensions);

// From Python's Outline. FP4 implies the type of its scales, and that channel scales divide.
WeightInfo info_of(std::string_view operation, const Text& scheme, std::int64_t n, std::int64_t k,
                   ScalarType scale_type, bool has_group_index, bool has_channel_scales);

// Checks types and shapes, which the library's flat arrays no longer have. Codes that are left out
// are [0, K].
QuantizedView view_of(const Text& scheme, const Tensor& codes, const Tensor& scales,
                      const OptionalTensor& zero_points, const OptionalTensor& group_index,
                      const OptionalTensor& channel_scales, bool channel_scales_divide,
                      const OptionalTensor& input_scale, const OptionalTensor& input_zero_point);

template <auto kFunction>
struct WithFields;

template <typename Result, typename... More, Result (*kFunction)(const QuantizedView&, More...)>
struct WithFields<kFunction> {
  static Result call(const Text& scheme, const Tensor& codes, const Tensor& scales,
                     const OptionalTensor& zero_points, const OptionalTensor& group_index,
                     const OptionalTensor& channel_scales, bool channel_scales_divide,
                     const OptionalTensor& input_scale, const OptionalTensor& input_zero_point,
                     More... more) {
    return kFunction(view_of(scheme, codes, scales, zero_points, group_index, channel_scales,
                             channel_scales_divide, input_scale, input_zero_point),
                     more...);
  }
};

// Makes an operator that starts with kFieldArguments of a function that starts with their view.
template <auto kFunction>
inline constexpr auto kWithFields = &WithFields<kFunction>::call;

// Uninitialised.
Fields allocate_fields(const WeightInfo& info, bool skips_codes = false);
QuantizedBuffers buffers_of(const Fields& fields);

}  // namespace needlefish::binding
