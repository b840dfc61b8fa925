#include "api/checks.h"

#include <cstdint>

#include "api/backend.h"
#include "core/checks.h"
#include "core/column_plan.h"
#include "core/errors.h"

namespace needlefish {
namespace {

constexpr int kPackedAlignment = 16;

void check_pointer(std::string_view operation, std::string_view name, const void* pointer,
                   int alignment) {
  require(pointer != nullptr, operation, ": ", name, " must have data, got a null pointer");
  const std::uintptr_t excess = reinterpret_cast<std::uintptr_t>(pointer) % alignment;
  require(excess == 0, operation, ": ", name, " must be aligned to ", alignment,
          " bytes, got an address that is off by ", excess);
}

}  // namespace

void check_layout(std::string_view operation, const PackedLayout& layout) {
  const int version = backend_of(layout.family).layout_version;
  require(layout.version == version, operation, ": the weight must be in version ", version,
          " of the ", layout.family, " layout, got version ", layout.version,
          "; pack it again from its portable form");
  check_info(operation, layout.info);
  require(is_plausible({layout.slot_size, layout.slots, layout.gathers}, layout.info), operation,
          ": the layout's slots must suit its weight, got ", layout);
}

void check_packed(std::string_view operation, const PackedView& packed) {
  check_layout(operation, packed.layout);
  const std::size_t bytes = backend_of(packed.layout.family).packed_bytes(packed.layout);
  require(packed.bytes.size() == bytes, operation, ": a packed weight of layout ", packed.layout,
          " must have ", bytes, " bytes, got ", packed.bytes.size());
  check_pointer(operation, "the packed weight", packed.bytes.data(), kPackedAlignment);
}

void check_linear(const LinearCall& call, const Context& context) {
  const MatrixView& x = call.x;
  const PackedLayout& layout = call.weight.layout;
  require(layout.family == context.family, "linear: x is on ", context.family,
          ", so the weight must be packed for ", context.family, ", got one packed for ",
          layout.family);
  check_packed("linear", call.weight);
  require(x.columns == layout.info.k,
          "linear: the last dimension of x must be the weight's K = ", layout.info.k, ", got ",
          x.columns);
  require(x.rows >= 0 && x.rows <= kMaxRows, "linear: x must have from 0 to ", kMaxRows,
          " rows, got ", x.rows);
  require(context.family == DeviceFamily::kCpu || x.type != FloatType::kFloat32,
          "linear: on a GPU x must be float16 or bfloat16, got float32; cast it to one of those");
  if (x.rows == 0) return;  // An empty array need have no address.
  check_pointer("linear", "x", x.data, size_of(x.type));
  check_pointer("linear", "y", call.y, size_of(x.type));
  if (call.bias != nullptr) check_pointer("linear", "the bias", call.bias, size_of(x.type));
}

}  // namespace needlefish
