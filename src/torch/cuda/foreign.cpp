// The private operators behind the raw GEMMs of `needlefish.compat` on a GPU.
#include "cuda/foreign.h"

#include <string>
#include <tuple>
#include <vector>

#include "core/errors.h"
#include "cuda/launch/launch.h"
#include "cuda/tuning/chooser.h"
#include "torch/bound_rows.h"

namespace needlefish::binding {
namespace {

using layout::Code;
using layout::Order;

// Its order, its codes, and whether x has two to a byte.
std::tuple<Order, Code, bool> parse_form(std::string_view form) {
  if (form == "marlin_int4") return {Order::kMarlin, Code::kInt4, false};
  if (form == "marlin_int8") return {Order::kMarlin, Code::kInt8, false};
  if (form == "marlin_fp8") return {Order::kMarlin, Code::kFp8, false};
  if (form == "qqq") return {Order::kMarlin, Code::kInt4ToInt8, false};
  if (form == "s8s4") return {Order::kRows, Code::kInt4ToInt8, false};
  if (form == "s4s4") return {Order::kRows, Code::kInt4ToInt8, true};
  if (form == "sm90_fp8") return {Order::kRows, Code::kFp8Direct, false};
  refuse("linear: the form must be a foreign layout, got ", Quoted{form});
}

// The arguments are y and the fields of Python's `Product`.
template <auto kUse, class... More>
auto with_product(const Tensor& y, const Text& form, const Tensor& x, std::int64_t n,
                  const Tensor& codes, const OptionalTensor& metadata, const OptionalTensor& scales,
                  const OptionalTensor& zero_points, const OptionalTensor& channel_scales,
                  const OptionalTensor& groups, const OptionalTensor& source_columns,
                  const OptionalTensor& x_scales, const OptionalTensor& bias, More... more) {
  const BoundRows rows("linear", x);
  const auto bytes = [&](const OptionalTensor& tensor) {
    require(!tensor || (tensor->device() == x.device() && tensor->is_contiguous()),
            "linear: the operands must be contiguous, and on x's device, ", DeviceOf{x});
    if (tensor) require_storage("linear", "each operand", *tensor);
    return elements<const std::byte>(tensor);
  };
  const auto [order, code, x_is_packed] = parse_form(form);
  const bool is_quantized = x_bytes(code) == 1;
  require(x.dim() == 2 && y.element_size() == 2 && std::ssize(bytes(y)) == 2 * x.size(0) * n &&
              (is_quantized ? x.element_size() == 1 && !bytes(x).empty()
                            : x.scalar_type() == y.scalar_type()),
          "linear: x and y must suit ", Quoted{form}, ", got ", ShapeOf{x}, " and ", ShapeOf{y});
  const cuda::Product product = cuda::product_of(cuda::ForeignCall{
      .order = order,
      .code = code,
      .n = n,
      .codes = bytes(codes),
      .metadata = bytes(metadata),
      .scales = bytes(scales),
      .zero_points = bytes(zero_points),
      .zero_points_are_floats = zero_points && zero_points->scalar_type() != ScalarType::Int,
      .channel_scales = bytes(channel_scales),
      .groups = bytes(groups),
      .source_columns = bytes(source_columns),
      .x = {x.const_data_ptr(), float_type("linear", "y", y.scalar_type()), x.size(0),
            x.size(1) * (x_is_packed ? 2 : 1), x.stride(0), x.stride(1)},
      .x_is_packed = x_is_packed,
      .x_scales = bytes(x_scales),
      .bias = bytes(bias),
      .y = y.mutable_data_ptr()});
  return kUse(product, rows.context(), more...);
}

void run(const cuda::Product& product, const Context& context,
         const std::optional<Text>& configuration) {
  if (product.arguments.m > 0) cuda::run_product(product, context, configuration.value_or(Text{}));
}

std::vector<std::string> configurations(const cuda::Product& product, const Context& context) {
  return cuda::configurations(problem_of(product, context));
}

constexpr auto kRun = &with_product<run, const std::optional<Text>&>;
constexpr auto kConfigurations = &with_product<configurations>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_fits_slots", TORCH_BOX(&cuda::fits_slots));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CUDA, library) {
  library.impl("_foreign_linear_into", TORCH_BOX(kRun));
  library.impl("_foreign_configurations", TORCH_BOX(kConfigurations));
}

}  // namespace needlefish::binding
