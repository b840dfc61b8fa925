#include "layout/embedding.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/scales.h"
#include "cuda/backend.h"
#include "cuda/launch/kernel_fields.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launcher.h"
#include "cuda/pack/sections.h"
#include "cuda/runtime/module.h"

namespace needlefish::cuda {

void embedding(const EmbeddingCall& call, const Context& context) {
  const Architecture architecture = architecture_of(context.device);
  const ContextGuard guard(context.device);
  const Sections sections(call.weight.layout);
  const layout::Element type = element_of(scale_type_of(call.type));

  auto key = std::tuple(context.device, key_of(sections.format), type);
  static KernelTable<decltype(key)> kernels;
  CUkernel kernel = kernels.find_or_load(
      key, [&] { return load_kernel(embedding_source(sections.format, type, architecture), 0); });
  const std::byte* const bytes = call.weight.bytes.data();
  layout::EmbeddingArguments arguments{
      .records = reinterpret_cast<const layout::u8*>(bytes),
      .channel_scales = reinterpret_cast<const float*>(bytes + sections.channel_scales),
      .indices = reinterpret_cast<const layout::i64*>(call.indices.data()),
      .y = call.y,
      .n = static_cast<int>(call.weight.layout.info.n),
      .k = static_cast<int>(call.weight.layout.info.k),
      .strip_records = static_cast<int>(sections.strip_records)};
  std::array<void*, 1> parameters{&arguments};
  const int threads = std::min(arguments.k, layout::kMostEmbeddingThreads);
  launch(kernel, {std::ssize(call.indices), threads}, parameters.data(), architecture, context);
}

}  // namespace needlefish::cuda
