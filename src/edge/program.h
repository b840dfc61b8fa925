// The part of an exported program that a delegate runs: some layers, and the tensors among them.
//
// It is stored in .pte files, so every version must stay readable. Numbers are little-endian words
// of 32 bits. A list is a count and its items, and text is a list of bytes. Version 1 has, in turn:
//
//   "NFSH", the version, and the CRC-32 of all that follows
//   the number of inputs
//   constants   [key, ElementType, [size]]
//   layers      [layout, activation, x, weight, bias, scales, zero points, norm's weight, residual,
//                Rule, FloatType, the norm's epsilon as a float, the scale of y as a float or else
//                0, its zero point, whether y is codes]
//   outputs     [tensor]
//
// Tensors are numbered: first the inputs, then the constants, and then the y of each layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "needlefish/linear.h"

namespace needlefish::edge {

// The first three are those of FloatType.
enum class ElementType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kUint8,
  kInt32,
  kInt64,
};

std::string_view to_string(ElementType type);
int size_of(ElementType type);

// Who decides how x is quantised: the weight's scheme, or PyTorch's quantisers (edge/linear.h).
enum class Rule : std::uint8_t { kScheme, kPt2e };

using TensorIndex = std::uint32_t;
inline constexpr TensorIndex kNoTensor = 0xFFFFFFFF;
inline constexpr std::size_t kMaxRank = 16;

// Its bytes are kept outside the program, under the key, so that they can be mapped and shared.
struct Constant {
  std::string key;
  ElementType type;
  std::vector<std::int32_t> sizes;
  std::size_t bytes;
};

struct Layer {
  PackedLayout layout;
  Activation activation;
  TensorIndex x;
  TensorIndex weight;
  TensorIndex bias;    // This and the next four may be kNoTensor.
  TensorIndex scales;  // Of x.
  TensorIndex zero_points;
  TensorIndex norm_weight;
  TensorIndex residual;
  Rule rule;
  FloatType type;  // Of the bias, and of a float y.
  float norm_epsilon;
  std::optional<OutputScale> output_scale;
  bool returns_codes;
};

struct Program {
  std::uint32_t inputs = 0;
  std::vector<Constant> constants;
  std::vector<Layer> layers;         // Each reads only tensors that come before its own y.
  std::vector<TensorIndex> outputs;  // Each is the y of a different layer.

  // Refuses bytes that are damaged, or from a later release.
  static Program parse(std::span<const std::byte> bytes);

  [[nodiscard]] std::size_t first_result() const { return inputs + constants.size(); }
  [[nodiscard]] bool is_constant(TensorIndex index) const {
    return index >= inputs && index < first_result();
  }
  // Every weight is packed for it.
  [[nodiscard]] DeviceFamily family() const {
    return layers.empty() ? DeviceFamily::kCpu : layers.front().layout.family;
  }
};

// The checksum of zlib.
std::uint32_t crc32(std::span<const std::byte> bytes);

}  // namespace needlefish::edge
