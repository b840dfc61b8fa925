// Writes the bytes of an edge::Program, and holds the tensors for running one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "core/integers.h"
#include "edge/interpreter.h"

namespace needlefish::testing_support {

class ProgramWriter {
 public:
  ProgramWriter& words(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) {
      for (int i = 0; i < 4; ++i) body.push_back(static_cast<std::byte>(value >> 8 * i));
    }
    return *this;
  }

  ProgramWriter& text(std::string_view value) {
    words({std::ssize(value)});
    for (const char character : value) body.push_back(static_cast<std::byte>(character));
    return *this;
  }

  // The body, after a header that suits it.
  [[nodiscard]] std::vector<std::byte> finish() const {
    std::vector<std::byte> bytes = ProgramWriter().words({0x4853464E, 1, edge::crc32(body)}).body;
    bytes.insert(bytes.end(), body.begin(), body.end());
    return bytes;
  }

  std::vector<std::byte> body;
};

// Tensor 0 is x, and 1 is a square weight. Two layers in float32 apply it in turn, with a ReLU.
inline ProgramWriter two_layers(const PackedLayout& layout, edge::Rule rule) {
  constexpr std::int64_t kNone = edge::kNoTensor;
  ProgramWriter writer;
  writer.words({1, 1}).text("weight");
  writer.words({static_cast<int>(edge::ElementType::kUint8), 1,
                static_cast<std::int64_t>(packed_bytes(layout)), 2});
  for (const int x : {0, 2}) {
    writer.text(to_string(layout)).text(x == 0 ? "relu" : "none");
    writer.words({x, 1, kNone, kNone, kNone, kNone, kNone, static_cast<int>(rule), 0, 0, 0, 0, 0});
  }
  return writer.words({1, 3});
}

// Every input is x. Each output is added to y.
class OneInput final : public edge::Arguments {
 public:
  [[nodiscard]] edge::Tensor input(std::size_t /*index*/) const override { return x; }

  void* output(std::size_t /*index*/, edge::ElementType type,
               std::span<const std::int32_t> sizes) override {
    std::int64_t bytes = size_of(type);
    for (const std::int32_t size : sizes) bytes *= size;
    return y.emplace_back(divide_up(bytes, sizeof(float))).data();
  }

  edge::Tensor x{};
  std::vector<std::vector<float>> y;
};

}  // namespace needlefish::testing_support
