#include "core/errors.h"

#include <array>
#include <charconv>
#include <cstddef>

namespace needlefish {

std::string to_string(Quoted quoted) {
  constexpr std::size_t kLongest = 96;
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string shown = "\"";
  for (const char character : quoted.text.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte >= ' ' && byte <= '~') {
      shown += character;
    } else {
      shown += {'\\', 'x', kHexDigits[byte >> 4], kHexDigits[byte & 0xF]};
    }
  }
  return shown + (quoted.text.size() > kLongest ? "\"..." : "\"");
}

std::string shortest_decimal(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

}  // namespace needlefish
