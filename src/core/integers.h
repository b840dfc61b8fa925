#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace needlefish {

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Digits alone, with no sign or leading zero, so that each number has one spelling.
template <typename Integer>
std::optional<Integer> parse_positive(std::string_view text) {
  Integer value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = error == std::errc{} && stop == text.data() + text.size();
  if (!whole || value < 1 || text.front() == '0') return std::nullopt;
  return value;
}

}  // namespace needlefish
