// Quantises a float layer, packs it for the CPU and multiplies, with no PyTorch.
#include <needlefish/linear.h>
#include <needlefish/quantize.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace nf = needlefish;

namespace {

constexpr int kTokens = 8;
constexpr int kInputs = 512;
constexpr int kOutputs = 256;

std::vector<float> chirp(int count, double rate) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(std::sin(rate * i * i));
  return values;
}

nf::MatrixView rows_of(const std::vector<float>& values, int rows) {
  return {values.data(), nf::FloatType::kFloat32, rows, kInputs, /*row_stride=*/kInputs};
}

// Of y, against the float product.
double relative_error(const std::vector<float>& y, const std::vector<float>& x,
                      const std::vector<float>& w) {
  double errors = 0;
  double squares = 0;
  for (int i = 0; i < kTokens * kOutputs; ++i) {
    double exact = 0;
    for (int k = 0; k < kInputs; ++k)
      exact += x[i / kOutputs * kInputs + k] * w[i % kOutputs * kInputs + k];
    errors += (y[i] - exact) * (y[i] - exact);
    squares += exact * exact;
  }
  return std::sqrt(errors / squares);
}

}  // namespace

int main() {
  const std::vector<float> w = chirp(kOutputs * kInputs, 1.0);
  const std::vector<float> x = chirp(kTokens * kInputs, 0.7);

  // Once for each weight.
  const nf::QuantizedWeight weight =
      nf::quantize(rows_of(w, kOutputs), nf::Scheme::parse("w4a8-g32"));
  const nf::PackedLayout layout =
      nf::plan_layout(weight.info, weight.group_index, nf::DeviceFamily::kCpu);
  std::vector<std::byte> packed(nf::packed_bytes(layout));
  nf::pack(weight.view(), layout, packed);

  // For each batch. An empty context means this thread.
  std::vector<float> y(kTokens * kOutputs);
  nf::linear({.x = rows_of(x, kTokens), .weight = {layout, packed}, .y = y.data()}, {});

  const double error = relative_error(y, x, w);
  std::printf("%zu bytes in place of %zu, with an error of %.1f%%\n", packed.size(),
              w.size() * sizeof(float), 100 * error);
  return error < 0.1 ? EXIT_SUCCESS : EXIT_FAILURE;  // Four bits cost about 6% on these values.
}
