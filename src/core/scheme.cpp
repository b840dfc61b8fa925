// The spelling of schemes, and which of them exist.
#include "needlefish/scheme.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/superblocks.h"
#include "core/token_code.h"
#include "layout/sparsity.h"

namespace needlefish {
namespace {

constexpr std::int32_t kActivationGroupSize = 128;

struct NamedScheme {
  std::string_view name;
  Scheme scheme;
  bool spells_others = false;  // Whether its element has schemes that are spelt out, too.
};

constexpr std::array kNamedSchemes{NamedScheme{"nvfp4", kNvfp4}, NamedScheme{"mxfp4", kMxfp4},
                                   NamedScheme{"nf4", kNf4, true},
                                   NamedScheme{"w16a16", kUnquantized}};

constexpr std::array kActivationElements{ActivationElement::kFloat, ActivationElement::kInt4,
                                         ActivationElement::kInt8, ActivationElement::kFp8};

std::string_view spelling(WeightElement element) { return traits_of(element).spelling; }

std::string_view spelling(ActivationElement element) {
  switch (element) {
    case ActivationElement::kFloat:
      return "a16";
    case ActivationElement::kInt4:
      return "a4";
    case ActivationElement::kInt8:
      return "a8";
    case ActivationElement::kFp8:
      return "afp8";
  }
  return "";
}

bool has_only_named_schemes(WeightElement element) {
  return std::ranges::any_of(kNamedSchemes, [=](const NamedScheme& named) {
    return named.scheme.weight == element && !named.spells_others;
  });
}

// The scheme's own name, or nothing if it has none.
std::string_view name_of(const Scheme& scheme) {
  const auto found = std::ranges::find(kNamedSchemes, scheme, &NamedScheme::scheme);
  return found == kNamedSchemes.end() ? "" : found->name;
}

void append(std::string& list, std::string_view separator, std::string_view item) {
  list += concatenate(list.empty() ? "" : separator, item);
}

// The reader allocates nothing, because PyTorch's operator reads a scheme on every call.
class SchemeReader {
 public:
  explicit SchemeReader(std::string_view text) : text_(text), rest_(text) {}

  bool consume(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  WeightElement weight() {
    for (const WeightElement element : kWeightElements) {
      if (!has_only_named_schemes(element) && consume(spelling(element))) return element;
    }
    refuse_spelling();
  }

  ActivationElement activation() {
    for (const ActivationElement element : kActivationElements) {
      if (consume(spelling(element))) return element;
    }
    refuse_spelling();
  }

  std::int32_t size(std::string_view name, char separator = '-') {
    const std::string_view digits = rest_.substr(0, rest_.find(separator));
    const std::int32_t value = parse_positive<std::int32_t>(digits).value_or(0);
    require(value >= 1 && value <= kMaxDimension, "scheme: ", name, " must be a number from 1 to ",
            kMaxDimension, ", got ", Quoted{text_});
    rest_.remove_prefix(digits.size());
    return value;
  }

  void expect_end() const {
    if (!rest_.empty()) refuse_spelling();
  }

 private:
  [[noreturn]] void refuse_spelling() const {
    std::string names;
    for (const NamedScheme& named : kNamedSchemes) append(names, ", ", named.name);
    std::string weights;
    for (const WeightElement element : kWeightElements) {
      if (!has_only_named_schemes(element)) append(weights, "|", spelling(element).substr(1));
    }
    refuse("scheme: must be ", names, " or w<", weights,
           ">a<16|4|8|fp8>[-g<size>|-t|-b<rows>x<columns>][-zp|-fzp|-min][-k4|-k8]",
           "[-as|-ag128][-azp][-2of4|-a2of4][-relu2], as in w4a16-g128, got ", Quoted{text_});
  }

  std::string_view text_;
  std::string_view rest_;
};

void check_named(std::string_view operation, const Scheme& scheme) {
  if (!has_only_named_schemes(scheme.weight) || !name_of(scheme).empty()) return;
  std::string names;
  for (const NamedScheme& named : kNamedSchemes) {
    if (named.scheme.weight == scheme.weight) append(names, " or ", named.name);
  }
  refuse(operation, ": a scheme of ", spelling(scheme.weight), " weights must be ", names, ", got ",
         scheme);
}

void check_activations(std::string_view operation, const Scheme& scheme) {
  require(!scheme.static_activations || quantizes_activations(scheme), operation,
          ": a static scale needs quantised activations, got ", scheme);
  require(!scheme.activation_zero_points || is_integer(scheme.activation), operation,
          ": -azp needs integer activations, got ", scheme);
  if (scheme.activation_group_size == 0) return;
  require(scheme.activation_group_size == kActivationGroupSize, operation,
          ": a group of activations must have ", kActivationGroupSize, " columns, got ", scheme);
  require(scheme.weight == WeightElement::kFp8 && scheme.activation == ActivationElement::kFp8,
          operation, ": groups of activations need wfp8afp8, got ", scheme);
  require(!scheme.static_activations, operation,
          ": a static scale excludes groups of activations, got ", scheme);
  require(scheme.group_size % kActivationGroupSize == 0, operation,
          ": the weight's groups must hold whole groups of activations, got ", scheme);
}

void check_superblocks(std::string_view operation, const Scheme& scheme) {
  if (!has_superblocks(scheme)) return;
  const bool has_minimums = scheme.zero_points == ZeroPoints::kMinimum;
  require(scheme.multiplier_bits == 8 || (scheme.multiplier_bits == 4 && has_minimums), operation,
          ": two levels of scales must be -k8 or -min-k4, got ", scheme);
  require((scheme.group_size == 16 || scheme.group_size == 32) && scheme.block_rows == 0, operation,
          ": two levels of scales need -g16 or -g32, got ", scheme);
  require(code_bits(scheme.weight) < 8 && scheme.sparsity == Sparsity::kNone &&
              (has_minimums || scheme.zero_points == ZeroPoints::kNone),
          operation, ": two levels of scales need dense weights of under 8 bits, with no -zp or ",
          "-fzp, got ", scheme);
}

void check_sparsity(std::string_view operation, const Scheme& scheme) {
  if (scheme.sparsity == Sparsity::kWeights) {
    require(!has_float_zero_points(scheme), operation,
            ": -2of4 needs a code for zero, which float zero points and minimums lack, got ",
            scheme);
    require(has_zero(scheme.weight), operation, ": -2of4 needs a code for zero, which ",
            spelling(scheme.weight), " lacks, got ", scheme);
    require(scheme.group_size % layout::kQuadInputs == 0, operation,
            ": with -2of4 the group size must be a multiple of 4, got ", scheme);
  }
  if (scheme.sparsity != Sparsity::kActivations && !scheme.squared_relu) return;
  require(scheme.weight == WeightElement::kFp8 && scheme.activation == ActivationElement::kFp8 &&
              scheme.group_size == 0 && scheme.activation_group_size == 0,
          operation, ": -a2of4 and -relu2 need wfp8afp8 without groups, got ", scheme);
}

}  // namespace

Scheme Scheme::parse(std::string_view text) {
  for (const NamedScheme& named : kNamedSchemes) {
    if (text == named.name) return named.scheme;
  }
  SchemeReader reader(text);
  Scheme scheme{.weight = reader.weight(), .activation = reader.activation()};
  if (reader.consume("-g")) {
    scheme.group_size = reader.size("the group size");
  } else if (reader.consume("-b")) {
    scheme.block_rows = reader.size("the height of a block", 'x');
    reader.consume("x");
    scheme.group_size = reader.size("the width of a block");
  } else {
    scheme.per_tensor = reader.consume("-t");
  }
  if (reader.consume("-zp")) {
    scheme.zero_points = ZeroPoints::kInteger;
  } else if (reader.consume("-fzp")) {
    scheme.zero_points = ZeroPoints::kFloat;
  } else if (reader.consume("-min")) {
    scheme.zero_points = ZeroPoints::kMinimum;
  }
  if (reader.consume("-k")) scheme.multiplier_bits = reader.size("the bits of a multiplier");
  scheme.static_activations = reader.consume("-as");
  if (reader.consume("-ag")) scheme.activation_group_size = reader.size("a group of activations");
  scheme.activation_zero_points = reader.consume("-azp");
  if (reader.consume("-2of4")) {
    scheme.sparsity = Sparsity::kWeights;
  } else if (reader.consume("-a2of4")) {
    scheme.sparsity = Sparsity::kActivations;
  }
  scheme.squared_relu = reader.consume("-relu2");
  reader.expect_end();
  check_scheme("scheme", scheme);
  return scheme;
}

// Also spells schemes that do not exist, for the errors that refuse them.
std::string to_string(const Scheme& scheme) {
  if (const std::string_view name = name_of(scheme); !name.empty()) return std::string(name);
  std::string text = concatenate(spelling(scheme.weight), spelling(scheme.activation));
  if (scheme.block_rows != 0) {
    text += concatenate("-b", scheme.block_rows, "x", scheme.group_size);
  } else if (scheme.group_size != 0) {
    text += concatenate("-g", scheme.group_size);
  }
  if (scheme.per_tensor) text += "-t";
  if (scheme.zero_points == ZeroPoints::kInteger) text += "-zp";
  if (scheme.zero_points == ZeroPoints::kFloat) text += "-fzp";
  if (scheme.zero_points == ZeroPoints::kMinimum) text += "-min";
  if (has_superblocks(scheme)) text += concatenate("-k", scheme.multiplier_bits);
  if (scheme.static_activations) text += "-as";
  if (scheme.activation_group_size != 0) text += concatenate("-ag", scheme.activation_group_size);
  if (scheme.activation_zero_points) text += "-azp";
  if (scheme.sparsity == Sparsity::kWeights) text += "-2of4";
  if (scheme.sparsity == Sparsity::kActivations) text += "-a2of4";
  if (scheme.squared_relu) text += "-relu2";
  return text;
}

void check_scheme(std::string_view operation, const Scheme& scheme) {
  const bool blocks = scheme.block_rows != 0;
  if (blocks) check_dimension(operation, "the height of a block", scheme.block_rows);
  if (blocks || scheme.group_size != 0) {
    check_dimension(operation, "the group size", scheme.group_size);
    require(!scheme.per_tensor, operation, ": a scale for the tensor excludes groups, got ",
            scheme);
  }
  require(is_integer(scheme.weight) || scheme.zero_points == ZeroPoints::kNone, operation,
          ": zero points need integer weights, got ", scheme);
  check_named(operation, scheme);
  check_activations(operation, scheme);
  check_superblocks(operation, scheme);
  check_sparsity(operation, scheme);
}

}  // namespace needlefish
