#include "tests/cpp/fuzz/fuzz_targets.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/bit_packing.h"
#include "core/checks.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "needlefish/formats.h"
#include "needlefish/linear.h"
#include "needlefish/sparse_formats.h"
#include "tests/cpp/support/programs.h"

namespace needlefish::testing_support {
namespace {

#ifdef NEEDLEFISH_HAS_CUDA
constexpr std::array kFamilies = {DeviceFamily::kCpu, DeviceFamily::kCuda};
#else
constexpr std::array kFamilies = {DeviceFamily::kCpu};
#endif

void expect(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

// For a step whose input has been accepted already.
void must_accept(const auto& step) {
  try {
    step();
  } catch (const std::invalid_argument& refusal) {
    throw std::logic_error(refusal.what());
  }
}

// Goes round its bytes for ever.
class Source {
 public:
  explicit Source(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  int byte() { return bytes_[next_++ % bytes_.size()]; }
  bool one_in(int count) { return byte() % count == count - 1; }
  template <typename Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[byte() % values.size()];
  }

  // Clearing some bits makes it likelier that floats are finite and indices in range.
  std::vector<std::byte> bytes(std::int64_t size) {
    const int mask = one_of({0xFF, 0x3F, 0x33, 0x01, 0x00});
    std::vector<std::byte> result(size);
    for (std::byte& value : result) value = static_cast<std::byte>(byte() & mask);
    return result;
  }

  // The rest of the input, or `valid` with at most one byte changed.
  std::string text(std::string valid) {
    if (one_in(2)) {
      const auto rest = bytes_.subspan(std::min(next_, bytes_.size()));
      return {rest.begin(), rest.end()};
    }
    if (one_in(2)) valid[byte() % valid.size()] = static_cast<char>(byte());
    return valid;
  }

  std::string scheme() {
    if (one_in(8)) return one_of({"nvfp4", "mxfp4", "w16a16"});
    std::string text = one_of({"w2", "w3", "w4", "w4", "w8", "wfp8"});
    text += one_of({"a16", "a16", "a16", "a4", "a8", "afp8"});
    text += one_of({"", "", "-t", "-g8", "-g32", "-g128", "-g1", "-g100", "-b16x128"});
    text += one_of({"", "", "-zp", "-fzp"});
    if (one_in(4)) text += one_of({"-as", "-ag128", "-azp", "-as-azp"});
    if (one_in(8)) text += one_of({"-2of4", "-a2of4", "-relu2"});
    return text;
  }

  WeightInfo info() {
    WeightInfo info{.scheme = Scheme::parse(scheme())};
    info.scale_type =
        fixed_scale_type(info.scheme)
            .value_or(one_of({ScaleType::kFloat16, ScaleType::kBFloat16, ScaleType::kFloat32}));
    info.n = one_of({1, 8, 64}) * (1 + byte() % 3);
    info.k = one_of({1, 4, 32, 128}) * (1 + byte() % 5);
    info.has_group_index = one_in(4);
    info.groups = divide_up(info.k, columns_per_group(info));
    if (info.has_group_index && one_in(2)) info.groups = 1 + byte() % 9;
    if (one_in(4)) info.channel_scales = one_of({ChannelScales::kMultiply, ChannelScales::kDivide});
    return info;
  }

 private:
  std::span<const std::uint8_t> bytes_;
  std::size_t next_ = 0;
};

void multiply(const PackedView& weight, std::int64_t m) {
  const WeightInfo& info = weight.layout.info;
  const std::vector<float> x(m * info.k, 1);
  std::vector<float> y(m * info.n);
  linear({.x = {x.data(), FloatType::kFloat32, m, info.k, info.k}, .weight = weight, .y = y.data()},
         {});
}

// A weight that a decoder returns can be used.
void use(const QuantizedWeight& weight) {
  must_accept([&] { validate(weight.view()); });
  for (const DeviceFamily family : kFamilies) {
    const PackedLayout layout = plan_layout(weight.info, weight.group_index, family);
    std::vector<std::byte> packed(packed_bytes(layout));
    pack(weight.view(), layout, packed);
    must_accept([&] {
      QuantizedWeight unpacked(weight.info);
      unpack({layout, packed}, unpacked.buffers());
      // 2:4 packing drops the sign of a zero.
      if (weight.info.scheme.sparsity == Sparsity::kWeights) unpacked.codes = weight.codes;
      expect(unpacked == weight, "packing lost something");
      if (family == DeviceFamily::kCpu) multiply({layout, packed}, 1);
    });
  }
}

void scheme_text(Source& source) {
  const Scheme scheme = Scheme::parse(source.text(source.scheme()));
  must_accept([&] { expect(Scheme::parse(to_string(scheme)) == scheme, "a scheme changed"); });
}

PackedLayout some_layout(Source& source) {
  const WeightInfo info = source.info();
  const std::vector<std::int32_t> group_index(info.has_group_index ? info.k : 0);
  return plan_layout(info, group_index, kFamilies[source.byte() % kFamilies.size()]);
}

void layout_text(Source& source) {
  const PackedLayout layout =
      PackedLayout::parse(source.text(source.one_in(2) ? to_string(some_layout(source)) : "cpu"));
  must_accept([&] {
    expect(PackedLayout::parse(to_string(layout)) == layout, "a layout changed");
    expect(packed_bytes(layout) > 0, "a layout is empty");
  });
}

// An exported program holds packed bytes, so they can be anything.
void damaged_bytes(Source& source) {
  const PackedLayout layout = some_layout(source);
  const std::vector<std::byte> packed =
      source.bytes(static_cast<std::int64_t>(packed_bytes(layout)));
  if (layout.family == DeviceFamily::kCpu && source.one_in(2))
    return multiply({layout, packed}, source.one_of({1, 3, 14}));
  QuantizedWeight weight(layout.info);
  unpack({layout, packed}, weight.buffers());
}

void dense_format(Source& source) {
  const StoredLayout layout{source.one_of({Format::kGptq, Format::kGptqV2, Format::kAwq,
                                           Format::kWords, Format::kBytes, Format::kQqq}),
                            source.one_in(4), source.one_in(4)};
  QuantizedWeight weight(source.info());
  const Stored<StoredShape> shapes = stored_shapes(layout, weight.info);
  std::vector<std::vector<std::byte>> files;
  for (const StoredShape& shape :
       {shapes.codes, shapes.scales, shapes.zero_points, shapes.group_index, shapes.channel_scales,
        shapes.input_scale, shapes.input_zero_point}) {
    files.push_back(source.bytes(shape.bytes()));
  }
  const StoredView stored{files[0], files[1], files[2], files[3], files[4], files[5], files[6]};
  decode(layout, weight.info, stored, weight.buffers());
  must_accept([&] {
    encode(layout, weight.view(),
           {files[0], files[1], files[2], files[3], files[4], files[5], files[6]});
    QuantizedWeight again(weight.info);
    decode(layout, weight.info, stored, again.buffers());
    expect(again == weight, "saving lost something");
  });
  use(weight);
}

void marlin_24(Source& source) {
  WeightInfo info{.scheme = Scheme::parse(source.one_of({"w4a16-2of4", "w8a16-g32-2of4"}))};
  info.n = 64;
  info.k = 32 * (1 + source.byte() % 4);
  info.groups = divide_up(info.k, columns_per_group(info));
  QuantizedWeight weight(source.one_in(2) ? source.info() : info);
  info = weight.info;
  const auto codes = source.bytes(info.n * info.k * code_bits(info.scheme.weight) / 16);
  std::vector<std::byte> meta = source.bytes(info.n * info.k / 8);
  if (source.one_in(2)) {  // Each quad's first index is then below its second.
    for (std::byte& pair : meta) pair = (pair & std::byte{0x55}) | std::byte{0x88};
  }
  const auto scales = source.bytes(std::ssize(weight.scales));
  decode_marlin_24(info, {codes, meta, scales}, weight.buffers());
  use(weight);
}

void bitmask(Source& source) {
  const std::int64_t n = 1 + source.byte() % 3;
  const std::int64_t k = 1 + source.byte() % 24;
  const std::int64_t size = source.one_of({1, 2, 4});
  const std::vector<std::byte> kept = source.bytes(n * k / 2 * size);
  std::vector<std::byte> mask = source.bytes(n * divide_up(k, 8));
  if (source.one_in(2)) std::ranges::fill(mask, std::byte{0xA3});
  std::vector<std::byte> out(n * k * size);
  expand_bitmask(n, k, kept, mask, out);
}

void bit_streams(Source& source) {
  const WeightElement element = Scheme::parse(source.scheme()).weight;
  const std::int64_t columns = source.byte();
  std::vector<std::uint8_t> bits(2 * bit_packed_row_bytes(element, columns));
  for (std::uint8_t& value : bits) value = source.byte();
  std::vector<std::uint8_t> codes(2 * columns);
  unpack_bits(element, columns, bits, codes);
}

// The checksum suits the damage, which would otherwise never reach the rest of the parser.
void delegate_program(Source& source) {
  const QuantizedWeight weight({Scheme::parse("w8a8-azp"), ScaleType::kFloat32, 4, 4, 1});
  const DeviceFamily family = source.one_in(8) ? DeviceFamily::kVulkan : DeviceFamily::kCpu;
  const PackedLayout layout = plan_layout(weight.info, {}, family);
  std::vector<std::byte> packed(packed_bytes(layout));
  pack(weight.view(), layout, packed);

  ProgramWriter writer =
      two_layers(layout, source.one_of({edge::Rule::kScheme, edge::Rule::kPt2e}));
  for (int changes = source.byte() % 8; changes > 0; --changes) {
    const int high = source.byte();
    const std::size_t place = (high * 256 + source.byte()) % writer.body.size();
    const std::size_t count =
        std::min<std::size_t>(source.one_of({1, 4}), writer.body.size() - place);
    std::ranges::copy(source.bytes(static_cast<std::int64_t>(count)), &writer.body[place]);
  }
  if (source.one_in(8)) writer.body.resize(source.byte());
  const edge::Program program = edge::Program::parse(writer.finish());
  const std::vector<std::span<const std::byte>> constants(program.constants.size(), packed);
  edge::check_constants(program, constants);

  const std::array<float, 8> x{1, -2, 3};
  const std::array<std::int32_t, 2> sizes{2, 4};
  OneInput arguments;
  arguments.x = {x.data(), source.one_of({edge::ElementType::kFloat32, edge::ElementType::kInt8}),
                 sizes};
  edge::interpret(program, constants, arguments, {});
}

constexpr std::array<void (*)(Source&), kFuzzTargets> kTargets = {
    scheme_text, layout_text, damaged_bytes, dense_format,
    marlin_24,   bitmask,     bit_streams,   delegate_program};

}  // namespace

bool fuzz(std::span<const std::uint8_t> input) {
  if (input.size() < 2) return false;
  Source source(input.subspan(1));
  try {
    kTargets[input[0] % kFuzzTargets](source);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace needlefish::testing_support

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  needlefish::testing_support::fuzz({data, size});
  return 0;
}
