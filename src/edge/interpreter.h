// Runs a Program on the CPU, with tensors that its caller owns. It knows nothing of ExecuTorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "edge/program.h"

namespace needlefish::edge {

// Its elements are contiguous.
struct Tensor {
  const void* data;
  ElementType type;
  std::span<const std::int32_t> sizes;
};

// The tensors outside a program, for one call.
class Arguments {
 public:
  virtual ~Arguments() = default;

  [[nodiscard]] virtual Tensor input(std::size_t index) const = 0;
  // Gives an output its sizes, and returns its memory.
  virtual void* output(std::size_t index, ElementType type,
                       std::span<const std::int32_t> sizes) = 0;
};

// The bytes of each of a program's constants, in order.
using ConstantBytes = std::span<const std::span<const std::byte>>;

// Refuses constants of the wrong size, and weights that do not suit their layers.
void check_constants(const Program& program, ConstantBytes constants);

// The constants have been checked. All working memory comes from the context.
void interpret(const Program& program, ConstantBytes constants, Arguments& arguments,
               const Context& context);

}  // namespace needlefish::edge
