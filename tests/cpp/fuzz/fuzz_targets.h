// What a fuzzer does with its bytes. Refusing them is fine; anything else that is thrown is a
// fault.
#pragma once

#include <cstdint>
#include <span>

namespace needlefish::testing_support {

// The first byte chooses a parser or a decoder. Returns whether that accepted the rest.
bool fuzz(std::span<const std::uint8_t> input);

inline constexpr int kFuzzTargets = 8;

}  // namespace needlefish::testing_support
