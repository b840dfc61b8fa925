// The spellings of the public enumerations and of schemes.
#include <cstddef>
#include <string>
#include <string_view>

#include "core/errors.h"
#include "core/integers.h"
#include "needlefish/context.h"
#include "needlefish/linear.h"
#include "needlefish/quantized_weight.h"
#include "needlefish/scheme.h"
#include "needlefish/tensor.h"

namespace needlefish {
namespace {

constexpr std::string_view kElements = "w4a16";
constexpr std::string_view kGroupOption = "-g";
constexpr std::string_view kZeroPointOption = "-zp";

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

}  // namespace

std::string_view to_string(FloatType type) {
  switch (type) {
    case FloatType::kFloat32:
      return "float32";
    case FloatType::kFloat16:
      return "float16";
    case FloatType::kBFloat16:
      return "bfloat16";
  }
  return "unknown";
}

std::string_view to_string(DeviceFamily family) {
  switch (family) {
    case DeviceFamily::kCpu:
      return "cpu";
    case DeviceFamily::kCuda:
      return "cuda";
  }
  return "unknown";
}

Activation parse_activation(std::string_view text) {
  if (text == "none") return Activation::kNone;
  if (text == "relu") return Activation::kRelu;
  if (text == "silu") return Activation::kSilu;
  if (text == "gelu") return Activation::kGelu;
  refuse("linear: the activation must be relu, silu, gelu or none, got ", Quoted{text});
}

Scheme Scheme::parse(std::string_view text) {
  Scheme scheme;
  std::string_view rest = text;
  const bool known_elements = consume(rest, kElements);
  if (known_elements && consume(rest, kGroupOption)) {
    const std::string_view digits = rest.substr(0, rest.find('-'));
    scheme.group_size = parse_positive<std::int32_t>(digits).value_or(0);
    require(scheme.group_size >= 1 && scheme.group_size <= kMaxDimension,
            "scheme: the group size must be a number from 1 to ", kMaxDimension, ", got ",
            Quoted{text});
    rest.remove_prefix(digits.size());
  }
  scheme.zero_points = consume(rest, kZeroPointOption);
  require(known_elements && rest.empty(),
          "scheme: must be w4a16[-g<size>][-zp], as in w4a16-g128, got ", Quoted{text});
  return scheme;
}

std::string to_string(const Scheme& scheme) {
  std::string text(kElements);
  if (scheme.group_size != 0) text += concatenate(kGroupOption, scheme.group_size);
  if (scheme.zero_points) text += kZeroPointOption;
  return text;
}

}  // namespace needlefish
