// The spellings of the public enumerations.
#include "core/names.h"

#include <string_view>

#include "core/errors.h"
#include "core/scales.h"
#include "needlefish/context.h"
#include "needlefish/linear.h"
#include "needlefish/quantized_weight.h"
#include "needlefish/tensor.h"

namespace needlefish {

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

std::string_view to_string(ScaleType type) {
  if (size_of(type) > 1) return to_string(float_type_of(type));
  return type == ScaleType::kFloat8E4M3 ? "float8_e4m3fn" : "float8_e8m0fnu";
}

std::string_view to_string(DeviceFamily family) {
  switch (family) {
    case DeviceFamily::kCpu:
      return "cpu";
    case DeviceFamily::kCuda:
      return "cuda";
    case DeviceFamily::kVulkan:
      return "vulkan";
  }
  return "unknown";
}

DeviceFamily parse_device_family(std::string_view operation, std::string_view text) {
  std::string names;
  for (const DeviceFamily family : {DeviceFamily::kCpu, DeviceFamily::kCuda}) {
    if (text == to_string(family)) return family;
    names += concatenate(names.empty() ? "" : " or ", family);
  }
  refuse(operation, ": device must be ", names, ", got ", Quoted{text});
}

Activation parse_activation(std::string_view text) {
  return parse_activation("parse_activation", text);
}

Activation parse_activation(std::string_view operation, std::string_view text) {
  if (text == "none") return Activation::kNone;
  if (text == "relu") return Activation::kRelu;
  if (text == "silu") return Activation::kSilu;
  if (text == "gelu") return Activation::kGelu;
  if (text == "relu2") return Activation::kRelu2;
  if (text == "swiglu") return Activation::kSwiglu;
  if (text == "geglu") return Activation::kGeglu;
  if (text == "geglu_tanh") return Activation::kGegluTanh;
  if (text == "swiglu_clamped") return Activation::kSwigluClamped;
  if (text == "swiglu_limit10") return Activation::kSwigluLimit10;
  refuse(operation,
         ": the activation must be relu, silu, gelu, relu2, swiglu, geglu, geglu_tanh, "
         "swiglu_clamped, swiglu_limit10 or none, got ",
         Quoted{text});
}

}  // namespace needlefish
