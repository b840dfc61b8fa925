// Errors for bad arguments, written as "<operation>: <rule>, got <value>".
#pragma once

#include <concepts>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace needlefish {

// A caller's text, which a message shows in quotes, escaped and cut short.
struct Quoted {
  std::string_view text;
};

// The name of the weight's array that a message is about. It is a literal, such as "scales".
struct FieldName {
  std::string_view name;
};

// The error for a bad argument.
struct Refusal : std::invalid_argument {
  Refusal(const std::string& message, FieldName name) : invalid_argument(message), field(name) {}

  // The message without its operation.
  [[nodiscard]] std::string_view rule() const;

  FieldName field;  // Its name is empty unless one array is at fault.
};

// PyTorch's stable ABI passes on only the text of an exception. So each thread also keeps the last
// refusal that it threw, and the binding reads it back.
[[noreturn]] void throw_refusal(const Refusal& refusal);
const std::optional<Refusal>& last_refusal();

inline std::string_view to_string(FieldName field) { return field.name; }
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
  FieldName field;
  const auto note = [&]<typename Part>([[maybe_unused]] const Part& part) {
    if constexpr (std::same_as<Part, FieldName>) field = part;
  };
  (note(parts), ...);
  throw_refusal({concatenate(parts...), field});
}

// Parts become text only on failure, so pass values rather than strings made from them.
template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    refuse(parts...);
  }
}

}  // namespace needlefish
