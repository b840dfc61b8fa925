#include "core/errors.h"

#include <array>
#include <charconv>
#include <cstddef>

namespace needlefish {
namespace {

std::optional<Refusal>& kept_refusal() {
  thread_local std::optional<Refusal> refusal;
  return refusal;
}

}  // namespace

std::string_view Refusal::rule() const {
  constexpr std::string_view kSeparator = ": ";
  const std::string_view message = what();
  const std::size_t end = message.find(kSeparator);
  return end == std::string_view::npos ? message : message.substr(end + kSeparator.size());
}

void throw_refusal(const Refusal& refusal) {
  kept_refusal() = refusal;
  throw Refusal(refusal);
}

const std::optional<Refusal>& last_refusal() { return kept_refusal(); }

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
