// The spelling of schemes, and which of them exist.
#include "needlefish/scheme.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "core/checks.h"
#include "core/errors.h"
#include "core/integers.h"

namespace needlefish {
namespace {

struct Elements {
  std::string_view text;
  WeightElement weight;
};

constexpr std::array<Elements, 5> kElements = {{{"w2a16", WeightElement::kInt2},
                                                {"w3a16", WeightElement::kInt3},
                                                {"w4a16", WeightElement::kInt4},
                                                {"w8a16", WeightElement::kInt8},
                                                {"wfp8a16", WeightElement::kFp8}}};

// Allocates nothing: PyTorch's operator reads a scheme on every call.
class SchemeReader {
 public:
  explicit SchemeReader(std::string_view text) : text_(text), rest_(text) {}

  bool consume(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  WeightElement elements() {
    for (const auto& [text, weight] : kElements) {
      if (consume(text)) return weight;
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
    refuse("scheme: must be nvfp4, mxfp4 or ",
           "w<2|3|4|8|fp8>a16[-g<size>|-t|-b<rows>x<columns>][-zp|-fzp], as in w4a16-g128, got ",
           Quoted{text_});
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

Scheme Scheme::parse(std::string_view text) {
  if (text == "nvfp4") return kNvfp4;
  if (text == "mxfp4") return kMxfp4;
  SchemeReader reader(text);
  Scheme scheme{.weight = reader.elements()};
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
  }
  reader.expect_end();
  check_scheme("scheme", scheme);
  return scheme;
}

// Also spells schemes that do not exist, for the errors that refuse them.
std::string to_string(const Scheme& scheme) {
  if (scheme == kNvfp4) return "nvfp4";
  if (scheme == kMxfp4) return "mxfp4";
  const auto* const elements = std::ranges::find(kElements, scheme.weight, &Elements::weight);
  std::string text(elements == kElements.end() ? "wfp4a16" : elements->text);
  if (scheme.block_rows != 0) {
    text += concatenate("-b", scheme.block_rows, "x", scheme.group_size);
  } else if (scheme.group_size != 0) {
    text += concatenate("-g", scheme.group_size);
  }
  if (scheme.per_tensor) text += "-t";
  if (scheme.zero_points == ZeroPoints::kInteger) text += "-zp";
  if (scheme.zero_points == ZeroPoints::kFloat) text += "-fzp";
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
  require(scheme.weight != WeightElement::kFp4 || scheme == kNvfp4 || scheme == kMxfp4, operation,
          ": FP4 weights must be nvfp4 or mxfp4, got ", scheme);
}

}  // namespace needlefish
