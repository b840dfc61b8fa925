#include "cuda/expand.h"

#include <array>
#include <tuple>

#include "core/errors.h"
#include "core/scales.h"
#include "cuda/launch/kernel_fields.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launcher.h"
#include "cuda/pack/sections.h"
#include "cuda/runtime/module.h"
#include "layout/expansion.h"
#include "needlefish/experts.h"

namespace needlefish::cuda {

void expand(const PackedView& first, std::int64_t experts, FloatType type, void* out,
            const Context& context) {
  require(size_of(type) == 2, "expand: on a GPU the type must be float16 or bfloat16, got ", type);
  const Architecture architecture = architecture_of(context.device);
  const ContextGuard guard(context.device);
  const Sections sections(first.layout);
  const layout::Element element = element_of(scale_type_of(type));
  const int shared_bytes = expand_shared_bytes(sections.format);

  const std::tuple key(context.device, key_of(sections.format), element);
  static KernelTable<std::remove_const_t<decltype(key)>> kernels;
  CUkernel kernel = kernels.find_or_load(key, [&] {
    return load_kernel(expand_source(sections.format, element, architecture), shared_bytes);
  });

  const auto* const bytes = reinterpret_cast<const layout::u8*>(first.bytes.data());
  layout::ExpandArguments arguments{
      .records = bytes,
      .channel_scales = bytes + sections.channel_scales,
      .source_columns = first.layout.gathers ? bytes + sections.source_columns : nullptr,
      .expert_stride = static_cast<layout::i64>(expert_stride(first.layout)),
      .weight = static_cast<layout::u16*>(out),
      .n = static_cast<int>(first.layout.info.n),
      .k = static_cast<int>(first.layout.info.k),
      .positions = static_cast<int>(sections.positions),
      .strip_records = static_cast<int>(sections.strip_records)};
  std::array<void*, 1> parameters{&arguments};
  launch(kernel,
         {.blocks = sections.strips * sections.strip_records,
          .threads = layout::kExpandThreads,
          .shared_bytes = shared_bytes,
          .parts = static_cast<int>(experts)},
         parameters.data(), architecture, context);
}

}  // namespace needlefish::cuda
