// How a layer's weights and activations are stored.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace needlefish {

enum class WeightElement : std::uint8_t { kInt4 };
enum class ActivationElement : std::uint8_t { kFloat };  // Left in its own type.

// Written `w<weight>a<activation>[-g<size>][-zp]`, as in "w4a16-g128".
struct Scheme {
  WeightElement weight = WeightElement::kInt4;
  ActivationElement activation = ActivationElement::kFloat;
  std::int32_t group_size = 0;  // 0: one scale for each output channel.
  bool zero_points = false;

  static Scheme parse(std::string_view text);

  friend bool operator==(const Scheme&, const Scheme&) = default;
};

std::string to_string(const Scheme& scheme);

}  // namespace needlefish
