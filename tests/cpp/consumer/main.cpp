// A user's program, built against the installed package.
#include <needlefish/bit_packing.h>
#include <needlefish/linear.h>
#include <needlefish/quantize.h>

#include <cstdlib>
#include <vector>

namespace nf = needlefish;

int main() {
  constexpr nf::FloatType kFloat = nf::FloatType::kFloat32;
  const std::vector<float> w = {1, 2, 4, 8, -4, 0.5, 0, 1};  // [2, 4]
  const std::vector<float> x = {1, 1, 1, 2};                 // [1, 4]

  const nf::QuantizedWeight weight =
      nf::quantize({w.data(), kFloat, 2, 4, 4}, nf::Scheme::parse("w4a16-g128"));
  const nf::PackedLayout layout =
      nf::plan_layout(weight.info, weight.group_index, nf::DeviceFamily::kCpu);
  std::vector<std::byte> packed(nf::packed_bytes(layout));
  nf::pack(weight.view(), layout, packed);

  std::vector<float> y(2);
  nf::linear({.x = {x.data(), kFloat, 1, 4, 4}, .weight = {layout, packed}, .y = y.data()}, {});
  return y == std::vector<float>{23, -1.5} ? EXIT_SUCCESS : EXIT_FAILURE;
}
