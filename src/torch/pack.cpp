// Private operators that pack weights and unpack them. Every tensor here is in host memory.
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "api/checks.h"
#include "core/errors.h"
#include "core/names.h"
#include "needlefish/capabilities.h"
#include "needlefish/experts.h"
#include "needlefish/packed_weight.h"
#include "torch/fields.h"

namespace needlefish::binding {
namespace {

constexpr std::size_t kHugePage = std::size_t{1} << 21;

// Reading a weight for one row misses the TLB at every small page, so huge ones gain up to a fifth
// on a Zen 3. This is only advice, so failure changes nothing.
void ask_for_huge_pages([[maybe_unused]] std::span<std::byte> bytes) {
#ifdef MADV_HUGEPAGE
  void* first = bytes.data();
  std::size_t size = bytes.size();
  if (std::align(kHugePage, kHugePage, first, size) != nullptr) {
    madvise(first, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

Tensor allocate_packed(Sizes sizes, DeviceFamily family) {
  Tensor packed = allocate(sizes, ScalarType::Byte);
  if (capabilities_of(family).uses_host_memory) ask_for_huge_pages(elements<std::byte>(packed));
  return packed;
}

void use_huge_pages(const Tensor& tensor) { ask_for_huge_pages(elements<std::byte>(tensor)); }

// A weight that fills no huge page can share one with its neighbours in memory. Linux 6.1 and later
// move them all, and change no address or value. Failure again changes nothing.
void move_to_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  const std::span bytes = elements<const std::byte>(tensor);
  const std::size_t before = reinterpret_cast<std::uintptr_t>(bytes.data()) % kHugePage;
  auto* const first = const_cast<std::byte*>(bytes.data()) - before;
  for (std::size_t offset = 0; offset < before + bytes.size(); offset += kHugePage) {
    madvise(first + offset, kHugePage, kCollapse);
  }
#endif
}

std::int64_t size_of_layout(const Text& layout) {
  return static_cast<std::int64_t>(packed_bytes(PackedLayout::parse(layout)));
}

// The bytes, still on the host, and their layout.
std::tuple<Tensor, std::string> pack_weight(const QuantizedView& weight, const Text& family) {
  const PackedLayout layout =
      plan_layout(weight.info, weight.group_index, parse_device_family("pack", family));
  const Tensor packed =
      allocate_packed({static_cast<std::int64_t>(packed_bytes(layout))}, layout.family);
  pack(weight, layout, elements<std::byte>(packed), torch_threads);
  return {packed, to_string(layout)};
}

// Room for `count` experts like the first, and their layout. `group_indices` is [count, K].
std::tuple<Tensor, std::string> plan_experts(const QuantizedView& first, std::int64_t count,
                                             const OptionalTensor& group_indices,
                                             const Text& family) {
  check_expert_count("pack", count);
  std::vector experts(count, first);
  if (group_indices) {
    check_array("pack", "group_indices", *group_indices, ScalarType::Int, 2);
    require(group_indices->size(0) == count, "pack: group_indices must have ", count, " rows, got ",
            ShapeOf{*group_indices});
    const std::int64_t k = group_indices->size(1);
    for (std::int64_t index = 0; index < count; ++index) {
      experts[index].group_index =
          elements<const std::int32_t>(*group_indices).subspan(index * k, k);
    }
  }
  const PackedLayout layout = plan_layout(experts, parse_device_family("pack", family));
  return {allocate_packed({count, static_cast<std::int64_t>(expert_stride(layout))}, layout.family),
          to_string(layout)};
}

void pack_expert(const QuantizedView& weight, const Tensor& packed, const Text& layout_text) {
  check_array("pack", "the packed bytes", packed, ScalarType::Byte, 1);
  const PackedLayout layout = PackedLayout::parse(layout_text);
  const std::span bytes = elements<std::byte>(packed);
  const std::size_t size = std::min(packed_bytes(layout), bytes.size());
  pack(weight, layout, bytes.first(size), torch_threads);
  std::ranges::fill(bytes.subspan(size), std::byte{0});
}

Fields unpack_weight(const Tensor& packed, const Text& layout) {
  check_array("unpack", "the packed bytes", packed, ScalarType::Byte, 1);
  const PackedView view{PackedLayout::parse(layout), elements<const std::byte>(packed)};
  check_packed("unpack", view);  // Before the layout decides how much to allocate.
  Fields fields = allocate_fields(view.layout.info);
  unpack(view, buffers_of(fields), torch_threads);
  return fields;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  define(library, "_pack(", kFieldArguments, ", str family) -> (Tensor, str)");
  define(library, "_plan_experts(", kFieldArguments,
         ", int count, Tensor? group_indices, str family) -> (Tensor, str)");
  define(library, "_pack_expert(", kFieldArguments, ", Tensor(a!) packed, str layout) -> ()");
  define(library, "_unpack(Tensor packed, str layout) -> ", kFieldResults);
  library.def("_use_huge_pages(Tensor(a!) untouched) -> ()");
  library.def("_move_to_huge_pages(Tensor bytes) -> ()");
  library.def("_packed_bytes(str layout) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_packed_bytes", TORCH_BOX(&size_of_layout));
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_pack", TORCH_BOX(kWithFields<pack_weight>));
  library.impl("_plan_experts", TORCH_BOX(kWithFields<plan_experts>));
  library.impl("_pack_expert", TORCH_BOX(kWithFields<pack_expert>));
  library.impl("_use_huge_pages", TORCH_BOX(&use_huge_pages));
  library.impl("_move_to_huge_pages", TORCH_BOX(&move_to_huge_pages));
  library.impl("_unpack", TORCH_BOX(&unpack_weight));
}

}  // namespace needlefish::binding
