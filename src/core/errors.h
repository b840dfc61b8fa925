// Errors for bad arguments, written as "<operation>: <rule>, got <value>".
#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

namespace needlefish {

// A caller's text, which a message shows in quotes, escaped and cut short.
struct Quoted {
  std::string_view text;
};

std::string to_string(Quoted quoted);
std::string shortest_decimal(double value);

// A part is text, a number, or anything with a to_string.
template <typename Part>
void append_part(std::string& message, const Part& part) {
  if constexpr (std::convertible_to<const Part&, std::string_view>) {
    message += part;
  } else if constexpr (std::integral<Part>) {
    message += std::to_string(part);
  } else if constexpr (std::floating_point<Part>) {
    message += shortest_decimal(part);
  } else {
    message += to_string(part);
  }
}

template <typename... Parts>
std::string concatenate(const Parts&... parts) {
  std::string message;
  (append_part(message, parts), ...);
  return message;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concatenate(parts...));
}

// Parts become text only on failure, so pass values rather than strings made from them.
template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    refuse(parts...);
  }
}

}  // namespace needlefish
