// Private operators over the GPU's kernel configurations, for tests, diagnostics and warming.
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "core/names.h"
#include "cuda/backend.h"
#include "cuda/possible_kernels.h"
#include "cuda/runtime/kernel_cache.h"
#include "torch/arguments.h"
#include "torch/bound_rows.h"
#include "torch/fields.h"

namespace needlefish::binding {
namespace {

PackedLayout gpu_layout(const Text& text) {
  const PackedLayout layout = PackedLayout::parse(text);
  require(layout.family == DeviceFamily::kCuda,
          "configurations: the weight must be packed for cuda, got ", layout.family);
  return layout;
}

std::vector<std::string> configurations(const Text& layout, std::int64_t device, bool fast_accum) {
  return cuda::configurations(gpu_layout(layout), {.fast_accum = fast_accum},
                              static_cast<int>(device));
}

std::vector<std::string> grouped_configurations(const Text& layout, std::int64_t device,
                                                bool fast_accum) {
  return cuda::configurations(gpu_layout(layout), {.fast_accum = fast_accum},
                              static_cast<int>(device),
                              /*is_grouped=*/true);
}

std::string chosen_configuration(const Text& layout, std::int64_t m, std::int64_t device,
                                 bool fast_accum) {
  require(m >= 1 && m <= kMaxRows, "configurations: M must be from 1 to ", kMaxRows, ", got ", m);
  const Context context{.device = static_cast<int>(device),
                        .batch_invariant = is_batch_invariant()};
  return cuda::chosen_configuration(gpu_layout(layout), {.fast_accum = fast_accum}, m, context);
}

double folding_share(const Tensor& packed, const Text& text) {
  const PackedLayout layout = gpu_layout(text);
  require(packed.is_cpu() && packed.scalar_type() == ScalarType::Byte && packed.is_contiguous() &&
              std::cmp_equal(packed.numel(), packed_bytes(layout)),
          "folding_share: the packed bytes must be those of one weight, on the CPU");
  return cuda::folding_share({layout, elements<const std::byte>(packed)});
}

void precompile(const Text& layout, ScalarType x_type, const Text& configuration,
                std::int64_t device, bool fast_accum) {
  require(x_type == ScalarType::Half || x_type == ScalarType::BFloat16,
          "precompile: x must be float16 or bfloat16, got ", TypeName{x_type});
  cuda::precompile(gpu_layout(layout), {.fast_accum = fast_accum},
                   float_type("precompile", "x", x_type), configuration, static_cast<int>(device));
}

using Texts = std::vector<std::string>;

cuda::Architecture architecture_of(std::int64_t device, const std::optional<Text>& name) {
  return name ? cuda::architecture_named(*name, "--arch")
              : cuda::architecture_of(static_cast<int>(device));
}

std::tuple<Texts, Texts, Texts> fields_of(const std::vector<cuda::KernelSource>& kernels) {
  std::tuple<Texts, Texts, Texts> fields;
  auto& [entries, texts, targets] = fields;
  for (const auto& [entry, text, target] : kernels) {
    entries.push_back(entry);
    texts.push_back(text);
    targets.push_back(target);
  }
  return fields;
}

// Returns the fields of each KernelSource, for Python's Outline. `architecture` stands in for
// `device`.
std::tuple<Texts, Texts, Texts> possible_kernels(
    const Text& scheme, std::int64_t n, std::int64_t k, ScalarType scale_type, bool has_group_index,
    ScalarType x_type, const std::optional<Text>& activation, bool fast_accum, std::int64_t device,
    const std::optional<Text>& architecture, bool is_experts, bool has_norm, bool has_residual) {
  require(x_type == ScalarType::Half || x_type == ScalarType::BFloat16,
          "warm: x must be float16 or bfloat16, got ", TypeName{x_type});
  const WeightInfo info =
      info_of("warm", scheme, n, k, scale_type, has_group_index, /*has_channel_scales=*/false);
  GemmOptions options{.fast_accum = fast_accum};
  if (activation) options.epilogue.activation = parse_activation("warm", *activation);
  if (has_norm) options.prologue.norm.emplace();
  alignas(16) static constexpr std::byte kUnread{};  // Only its alignment matters.
  if (has_residual) options.epilogue.residual = &kUnread;

  return fields_of(cuda::possible_kernels(info, float_type("warm", "x", x_type), options,
                                          architecture_of(device, architecture), is_experts));
}

std::tuple<Texts, Texts, Texts> kernels_of_layout(const Text& layout, ScalarType x_type,
                                                  const std::optional<Text>& activation,
                                                  std::int64_t device,
                                                  const std::optional<Text>& architecture,
                                                  bool is_experts) {
  GemmOptions options;
  if (activation) options.epilogue.activation = parse_activation("warm", *activation);
  return fields_of(cuda::possible_kernels(PackedLayout::parse(layout),
                                          float_type("warm", "x", x_type), options,
                                          architecture_of(device, architecture), is_experts));
}

std::tuple<Texts, Texts, Texts> chosen_kernels(const Text& layout, ScalarType x_type,
                                               const std::optional<Text>& activation,
                                               std::int64_t device, std::int64_t most_rows) {
  GemmOptions options;
  if (activation) options.epilogue.activation = parse_activation("warm", *activation);
  const Context context{.device = static_cast<int>(device),
                        .batch_invariant = is_batch_invariant()};
  return fields_of(cuda::chosen_kernels(gpu_layout(layout), float_type("warm", "x", x_type),
                                        options, most_rows, context));
}

bool compile_into_cache(const Text& entry, const Text& text, const Text& target) {
  return cuda::compile_into_cache({entry, text, target});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_configurations", TORCH_BOX(&configurations));
  library.impl("_grouped_configurations", TORCH_BOX(&grouped_configurations));
  library.impl("_chosen_configuration", TORCH_BOX(&chosen_configuration));
  library.impl("_folding_share", TORCH_BOX(&folding_share));
  library.impl("_precompile", TORCH_BOX(&precompile));
  library.impl("_possible_kernels", TORCH_BOX(&possible_kernels));
  library.impl("_kernels_of_layout", TORCH_BOX(&kernels_of_layout));
  library.impl("_chosen_kernels", TORCH_BOX(&chosen_kernels));
  library.impl("_compile_into_cache", TORCH_BOX(&compile_into_cache));
}

}  // namespace needlefish::binding
