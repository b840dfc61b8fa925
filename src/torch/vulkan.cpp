// Private operators for Vulkan. No tensor is ever in its memory, so they only pack and diagnose.
#include <stdexcept>
#include <string>
#include <tuple>

#include "api/checks.h"
#include "core/errors.h"
#include "needlefish/packed_weight.h"
#include "torch/fields.h"

#ifdef NEEDLEFISH_HAS_VULKAN
#include "vulkan/own_device.h"
#include "vulkan/self_check.h"
#endif

namespace needlefish::binding {
namespace {

// The bytes and the layout of the same weight, packed for Vulkan.
std::tuple<Tensor, std::string> repack_for_vulkan(const Tensor& packed, const Text& text) {
  check_array("pack", "the packed bytes", packed, ScalarType::Byte, 1);
  const PackedView source{PackedLayout::parse(text), elements<const std::byte>(packed)};
  check_packed("pack", source);
  check_supported("pack", source.layout.info, DeviceFamily::kVulkan);
  QuantizedWeight weight(source.layout.info);
  unpack(source, weight.buffers(), torch_threads);
  const PackedLayout layout = plan_layout(weight.info, {}, DeviceFamily::kVulkan);
  const Tensor bytes =
      allocate({static_cast<std::int64_t>(packed_bytes(layout))}, ScalarType::Byte);
  pack(weight.view(), layout, elements<std::byte>(bytes), torch_threads);
  return {bytes, to_string(layout)};
}

#ifdef NEEDLEFISH_HAS_VULKAN
std::string describe_vulkan() {
  const vulkan::OwnDevice device;
  const vulkan::DeviceTraits traits = vulkan::Driver(device.handles).traits;
  return concatenate(device.description, "\n", traits.has_dot_product ? "with" : "without",
                     " integer dot products, ", traits.fragment ? "with" : "without",
                     " cooperative matrices");
}

// A line for each layer that passed.
std::string check_vulkan() {
  const vulkan::OwnDevice device;
  vulkan::Pipelines pipelines(device.handles);
  vulkan::Queue queue(pipelines, device.queue, device.queue_family);
  std::string lines;
  for (const std::string& line : vulkan::self_check(queue)) lines += line + "\n";
  return lines;
}
#else
std::string describe_vulkan() {
  throw std::runtime_error("needlefish was built without NEEDLEFISH_BUILD_VULKAN");
}

std::string check_vulkan() { return describe_vulkan(); }
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_repack_for_vulkan(Tensor packed, str layout) -> (Tensor, str)");
  library.def("_describe_vulkan() -> str");
  library.def("_check_vulkan() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_repack_for_vulkan", TORCH_BOX(&repack_for_vulkan));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_describe_vulkan", TORCH_BOX(&describe_vulkan));
  library.impl("_check_vulkan", TORCH_BOX(&check_vulkan));
}

}  // namespace needlefish::binding
