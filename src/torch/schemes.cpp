// Private operators behind Python's Scheme, so that only C++ reads and writes a scheme's text.
#include <tuple>
#include <vector>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/scales.h"
#include "needlefish/packed_weight.h"
#include "torch/arguments.h"

namespace needlefish::binding {
namespace {

using std::int64_t;

// A scheme travels as its fields in order, with enumerators as their numbers.
using Numbers = std::vector<int64_t>;

// The structured binding stops compiling when Scheme gains a field, which Python's then needs too.
template <typename Visit>
void for_each_field(Scheme& scheme, const Visit& visit) {
  auto& [weight, activation, group_size, zero_points, per_tensor, block_rows, static_activations,
         activation_zero_points, activation_group_size, sparsity, squared_relu, multiplier_bits] =
      scheme;
  [&](auto&... fields) { (visit(fields), ...); }(
      weight, activation, group_size, zero_points, per_tensor, block_rows, static_activations,
      activation_zero_points, activation_group_size, sparsity, squared_relu, multiplier_bits);
}

Numbers parse_scheme(const Text& text) {
  Scheme scheme = Scheme::parse(text);
  Numbers numbers;
  for_each_field(scheme, [&](auto field) { numbers.push_back(static_cast<int64_t>(field)); });
  return numbers;
}

std::string spell_scheme(const Numbers& numbers) {
  Scheme scheme;
  std::size_t next = 0;
  for_each_field(scheme, [&]<typename T>(T& field) { field = static_cast<T>(numbers.at(next++)); });
  return to_string(scheme);
}

// The name of the scales' type if the scheme fixes it, and whether it allows a group_index.
std::tuple<std::string, bool> describe_scheme(const Text& text) {
  const Scheme scheme = Scheme::parse(text);
  const std::optional type = fixed_scale_type(scheme);
  return {std::string(type ? to_string(*type) : ""), takes_group_index(scheme)};
}

std::string scheme_of_layout(const Text& layout) {
  return to_string(PackedLayout::parse(layout).info.scheme);
}

int64_t count_elements() { return std::ssize(kWeightElements); }

// The spelling, the bits, whether it is an integer, and the code of zero.
std::tuple<std::string, int64_t, bool, int64_t> describe_element(int64_t number) {
  const WeightElement element = kWeightElements.at(number);
  return {std::string(traits_of(element).spelling), code_bits(element), is_integer(element),
          zero_code(element)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_parse_scheme(str scheme) -> int[]");
  library.def("_spell_scheme(int[] fields) -> str");
  library.def("_describe_scheme(str scheme) -> (str, bool)");
  library.def("_scheme_of_layout(str layout) -> str");
  library.def("_count_elements() -> int");
  library.def("_describe_element(int number) -> (str, int, bool, int)");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_parse_scheme", TORCH_BOX(&parse_scheme));
  library.impl("_spell_scheme", TORCH_BOX(&spell_scheme));
  library.impl("_describe_scheme", TORCH_BOX(&describe_scheme));
  library.impl("_scheme_of_layout", TORCH_BOX(&scheme_of_layout));
  library.impl("_count_elements", TORCH_BOX(&count_elements));
  library.impl("_describe_element", TORCH_BOX(&describe_element));
}

}  // namespace needlefish::binding
