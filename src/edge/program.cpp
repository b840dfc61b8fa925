#include "edge/program.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/errors.h"

namespace needlefish::edge {
namespace {

constexpr std::string_view kMagic = "NFSH";
constexpr std::uint32_t kVersion = 1;
constexpr std::uint32_t kMaxInputs = 1 << 16;

struct ElementTraits {
  std::string_view name;
  int size;
};

// In the order of ElementType.
constexpr std::array<ElementTraits, 8> kElements{{{"float32", 4},
                                                  {"float16", 2},
                                                  {"bfloat16", 2},
                                                  {"float64", 8},
                                                  {"int8", 1},
                                                  {"uint8", 1},
                                                  {"int32", 4},
                                                  {"int64", 8}}};

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  [[nodiscard]] std::span<const std::byte> rest() const { return rest_; }

  std::string_view characters(std::size_t count) {
    require(count <= rest_.size(), "program: the next field must have ", count, " bytes, got ",
            rest_.size());
    const std::string_view found(reinterpret_cast<const char*>(rest_.data()), count);
    rest_ = rest_.subspan(count);
    return found;
  }

  std::string_view text() { return characters(word()); }

  std::uint32_t word() {
    const std::string_view bytes = characters(4);
    std::uint32_t value = 0;
    for (int i = 0; i < 4; ++i)
      value |= std::uint32_t{static_cast<std::uint8_t>(bytes[i])} << 8 * i;
    return value;
  }

  // `last` is the greatest value allowed.
  template <typename Value>
  Value up_to(Value last, std::string_view name) {
    const std::uint32_t value = word();
    const auto limit = static_cast<std::uint32_t>(last);
    require(value <= limit, "program: ", name, " must be at most ", limit, ", got ", value);
    return static_cast<Value>(value);
  }

 private:
  std::span<const std::byte> rest_;
};

void read_header(Reader& reader) {
  const std::string_view magic = reader.characters(kMagic.size());
  require(magic == kMagic, "program: must start with ", kMagic, ", got ", Quoted{magic});
  const std::uint32_t version = reader.word();
  require(version == kVersion, "program: this release reads version ", kVersion, ", got version ",
          version);
  const std::uint32_t stored = reader.word();
  const std::uint32_t found = crc32(reader.rest());
  require(found == stored, "program: its checksum must be ", stored, ", got ", found,
          "; the file is damaged");
}

Constant read_constant(Reader& reader) {
  Constant constant{std::string(reader.text()), reader.up_to(ElementType::kInt64, "a type")};
  constant.sizes.resize(reader.up_to(kMaxRank, "a rank"));
  constant.bytes = size_of(constant.type);
  for (std::int32_t& size : constant.sizes) {
    size = reader.up_to(std::numeric_limits<std::int32_t>::max(), "a size");
    require(!__builtin_mul_overflow(constant.bytes, size, &constant.bytes),
            "program: a constant must fit in memory, got ", Quoted{constant.key});
  }
  return constant;
}

// `earlier` is the number of tensors that it may read.
Layer read_layer(Reader& reader, std::size_t earlier) {
  const auto operand = [&](bool is_optional) {
    const TensorIndex index = reader.word();
    require(index < earlier || (is_optional && index == kNoTensor),
            "program: a layer must read one of the ", earlier, " tensors before it, got ", index);
    return index;
  };
  Layer layer{.layout = PackedLayout::parse(reader.text()),
              .activation = parse_activation(reader.text()),
              .x = operand(false),
              .weight = operand(false),
              .bias = operand(true),
              .scales = operand(true),
              .zero_points = operand(true),
              .norm_weight = operand(true),
              .residual = operand(true),
              .rule = reader.up_to(Rule::kPt2e, "a rule"),
              .type = reader.up_to(FloatType::kBFloat16, "a layer's type"),
              .norm_epsilon = std::bit_cast<float>(reader.word())};
  const OutputScale output{std::bit_cast<float>(reader.word()),
                           std::bit_cast<std::int32_t>(reader.word())};
  if (output.scale != 0) layer.output_scale = output;
  layer.returns_codes = reader.up_to(true, "a flag");

  require((layer.scales == kNoTensor) == (layer.zero_points == kNoTensor),
          "program: x must have both scales and zero points or neither, got one of them");
  const bool has_grids = layer.scales != kNoTensor || layer.output_scale || layer.returns_codes;
  require(layer.rule == Rule::kPt2e || !has_grids,
          "program: only PT2E's layers take scales for x or y, got another that has them");
  require(layer.rule == Rule::kScheme ||
              (layer.norm_weight == kNoTensor && layer.residual == kNoTensor),
          "program: PT2E's layers take neither a norm nor a residual, got one that does");
  return layer;
}

void check_device(const Program& program, const Layer& layer) {
  const DeviceFamily family = layer.layout.family;
  require(family == program.family() && family != DeviceFamily::kCuda,
          "program: its weights must all be packed for the cpu, or all for vulkan, got ",
          layer.layout);
  if (family == DeviceFamily::kCpu) return;
  require(program.is_constant(layer.weight),
          "program: on vulkan a weight must be a constant, got tensor ", layer.weight);
  for (const TensorIndex given : {layer.scales, layer.zero_points}) {
    require(given == kNoTensor || given < program.first_result(),
            "program: on vulkan no layer's y may be the scales of an x, got tensor ", given);
  }
}

}  // namespace

std::string_view to_string(ElementType type) {
  return kElements[static_cast<std::size_t>(type)].name;
}

int size_of(ElementType type) { return kElements[static_cast<std::size_t>(type)].size; }

std::uint32_t crc32(std::span<const std::byte> bytes) {
  constexpr std::uint32_t kPolynomial = 0xEDB88320;
  std::uint32_t sum = ~0U;
  for (const std::byte byte : bytes) {
    sum ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ (sum % 2 * kPolynomial);
  }
  return ~sum;
}

// Lists grow as their items are read, so a false count cannot ask for much memory.
Program Program::parse(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  read_header(reader);
  Program program{.inputs = reader.up_to(kMaxInputs, "the number of inputs")};
  for (std::uint32_t left = reader.word(); left > 0; --left) {
    program.constants.push_back(read_constant(reader));
  }
  for (std::uint32_t left = reader.word(); left > 0; --left) {
    program.layers.push_back(read_layer(reader, program.first_result() + program.layers.size()));
    check_device(program, program.layers.back());
  }
  for (std::uint32_t left = reader.word(); left > 0; --left) {
    const TensorIndex output = reader.word();
    const bool is_result =
        output >= program.first_result() && output - program.first_result() < program.layers.size();
    require(is_result && std::ranges::count(program.outputs, output) == 0,
            "program: each output must be the y of a different layer, got tensor ", output);
    program.outputs.push_back(output);
  }
  require(reader.rest().empty(), "program: must end after its outputs, got ", reader.rest().size(),
          " more bytes");
  return program;
}

}  // namespace needlefish::edge
