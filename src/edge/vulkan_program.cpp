#include "edge/vulkan_program.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/errors.h"
#include "core/integers.h"
#include "edge/tensors.h"
#include "vulkan/linear.h"
#include "vulkan/packed_layout.h"
#include "vulkan/self_check.h"

namespace needlefish::edge {
namespace {

using vulkan::BufferRange;
using vulkan::DeviceBuffer;
using vulkan::shader::Grid;
using DeviceConstants = std::span<const std::shared_ptr<const DeviceBuffer>>;

// The tensors that a layer's shaders read.
auto operands_of(const Layer& layer) {
  return std::array{layer.x, layer.weight, layer.bias, layer.norm_weight, layer.residual};
}

std::vector<Grid> grids_of(const GivenScales& given, std::int64_t rows) {
  check_scales(given, rows);
  std::vector<Grid> grids(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto [scale, zero_point] = scale_of_row(given, row);
    grids[row] = {static_cast<float>(scale), static_cast<float>(1 / scale), zero_point};
  }
  return grids;
}

// Part of the workspace. What goes to or from the host has the same place in the staging memory.
struct Place {
  std::size_t offset = 0;
  std::size_t bytes = 0;

  [[nodiscard]] std::size_t end() const { return offset + bytes; }
};

// One call of a program. Its memory holds, in turn, the inputs and the grids of x, which are copied
// in; the status, which goes both ways; the outputs, which are copied out; and all the rest.
class Submission {
 public:
  Submission(const Program& program, ConstantBytes host_constants, DeviceConstants constants,
             Arguments& arguments, const vulkan::DeviceTraits& traits)
      : program_(program),
        constants_(constants),
        arguments_(arguments),
        tensors_(program, host_constants, arguments, std::pmr::new_delete_resource()),
        places_(program.first_result() + program.layers.size()) {
    for (const Layer& layer : program.layers) add_step(layer);
    status_ = take(sizeof(std::uint32_t));
    for (const TensorIndex output : program.outputs) place(output);
    staged_bytes_ = bytes_;
    std::int64_t scratch_bytes = 0;
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      place(program.first_result() + index);
      scratch_bytes = std::max(scratch_bytes, vulkan::scratch_bytes(steps_[index].call, traits));
    }
    scratch_ = take(scratch_bytes);
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::size_t staged_bytes() const { return staged_bytes_; }

  void write_inputs(std::byte* staging) const {
    const auto write = [&](Place place, const void* data) {
      if (place.bytes > 0) std::memcpy(staging + place.offset, data, place.bytes);
    };
    for (TensorIndex input = 0; input < program_.inputs; ++input) {
      if (const auto& place = places_[input]) write(*place, tensors_[input].data);
    }
    for (const Step& step : steps_) write(step.grids_place, step.grids.data());
    std::memset(staging + status_.offset, 0, status_.bytes);
  }

  void record(vulkan::Commands& commands, const DeviceBuffer& staging,
              const DeviceBuffer& workspace) const {
    const auto range = [&](Place place) {
      return workspace.range(place.offset,
                             divide_up(static_cast<std::int64_t>(place.bytes), 4) * 4);
    };
    const auto tensor = [&](TensorIndex index) {
      if (index == kNoTensor) return BufferRange{};
      const std::optional<Place>& place = places_[index];
      return place ? range(*place) : constants_[index - program_.inputs]->range();
    };
    commands.copy(staging.range(0, status_.end()), workspace.range());
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      const Layer& layer = program_.layers[index];
      vulkan::Call call = steps_[index].call;
      call.x = tensor(layer.x);
      call.weight = tensor(layer.weight);
      call.y = tensor(program_.first_result() + index);
      call.scratch = range(scratch_);
      call.bias = tensor(layer.bias);
      if (call.norm) call.norm->weight = tensor(layer.norm_weight);
      call.residual = tensor(layer.residual);
      if (call.pt2e) call.pt2e->status = range(status_);
      if (call.pt2e && layer.scales != kNoTensor)
        call.pt2e->grids = range(steps_[index].grids_place);
      vulkan::record_linear(commands, call);
    }
    const std::size_t returned = staged_bytes_ - status_.offset;
    commands.copy(workspace.range(status_.offset, returned),
                  staging.range(status_.offset, returned));
  }

  void read_outputs(const std::byte* staging) const {
    require(staging[status_.offset] == std::byte{0}, "linear: an int8 y cannot hold NaN, got one");
    for (std::size_t index = 0; index < program_.outputs.size(); ++index) {
      const Tensor y = tensors_[program_.outputs[index]];
      const Place place = places_[program_.outputs[index]].value_or(Place{});
      std::copy_n(staging + place.offset, place.bytes,
                  static_cast<std::byte*>(arguments_.output(index, y.type, y.sizes)));
    }
  }

 private:
  struct Step {
    vulkan::Call call;  // It has no buffers yet.
    std::vector<Grid> grids;
    Place grids_place;
  };

  Place take(std::size_t bytes) {
    constexpr std::size_t kAlignment = vulkan::kBindingAlignment;
    const Place place{bytes_, bytes};
    bytes_ = (place.end() + kAlignment - 1) / kAlignment * kAlignment;
    return place;
  }

  void place(TensorIndex index) {
    if (!places_[index]) places_[index] = take(count_bytes(tensors_[index]));
  }

  void add_step(const Layer& layer) {
    const std::int64_t rows = tensors_.add_result().rows;
    for (const TensorIndex operand : operands_of(layer)) {
      if (operand < program_.inputs) place(operand);
    }
    Step& step = steps_.emplace_back(Step{{{.type = layer.type,
                                            .rows = rows,
                                            .layout = layer.layout,
                                            .activation = layer.activation}}});
    if (layer.norm_weight != kNoTensor) step.call.norm = {.epsilon = layer.norm_epsilon};
    if (layer.rule == Rule::kScheme) return;

    auto& pt2e = step.call.pt2e.emplace(vulkan::Pt2eOptions{.output_scale = layer.output_scale,
                                                            .returns_codes = layer.returns_codes});
    const ElementType x_type = tensors_[layer.x].type;
    if (x_type != ElementType::kInt8) pt2e.x_type = static_cast<FloatType>(x_type);
    if (layer.scales == kNoTensor) return;
    step.grids = grids_of(tensors_.scales_of(layer).view(), rows);
    step.grids_place = take(step.grids.size() * sizeof(Grid));
  }

  const Program& program_;
  DeviceConstants constants_;
  Arguments& arguments_;
  Tensors tensors_;
  std::vector<std::optional<Place>> places_;  // Of each tensor. Constants have none.
  std::vector<Step> steps_;
  Place status_;
  Place scratch_;
  std::size_t staged_bytes_ = 0;
  std::size_t bytes_ = 0;
};

void grow(DeviceBuffer& buffer, std::size_t bytes, const vulkan::Driver& driver,
          vulkan::Memory memory) {
  if (buffer.size() >= bytes) return;
  buffer = {};  // The old one goes first, to make room.
  buffer = {driver, bytes, memory};
}

}  // namespace

VulkanRuntime::VulkanRuntime(PFN_vkGetInstanceProcAddr loader)
    : device_(loader),
      pipelines_(device_.handles),
      queue_(pipelines_, device_.queue, device_.queue_family) {
  vulkan::self_check(queue_);
}

VulkanRuntime& VulkanRuntime::shared() {
  // It is never destroyed, because at exit the driver may already have been unloaded.
  static auto* const runtime = new VulkanRuntime();
  return *runtime;
}

std::shared_ptr<const DeviceBuffer> VulkanRuntime::upload(const std::string& key,
                                                          std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(constants_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr buffer = constants_[key].lock();
  if (!buffer) constants_[key] = buffer = std::make_shared<DeviceBuffer>(queue_.upload(bytes));
  return buffer;
}

VulkanProgram::VulkanProgram(const Program& program, ConstantBytes constants,
                             VulkanRuntime& runtime)
    : program_(program),
      runtime_(runtime),
      on_device_(constants.size()),
      on_host_(constants.size()) {
  for (const Layer& layer : program.layers) {
    for (const TensorIndex operand : operands_of(layer)) {
      if (!program.is_constant(operand)) continue;
      const std::size_t index = operand - program.inputs;
      on_device_[index] = runtime.upload(program.constants[index].key, constants[index]);
    }
    for (const TensorIndex operand : {layer.scales, layer.zero_points}) {
      if (!program.is_constant(operand)) continue;
      const std::size_t index = operand - program.inputs;
      on_host_[index].assign(constants[index].begin(), constants[index].end());
    }
  }
}

void VulkanProgram::run(Arguments& arguments) const {
  const vulkan::Driver& driver = runtime_.pipelines_.driver;
  const std::vector<std::span<const std::byte>> host_constants(on_host_.begin(), on_host_.end());
  const Submission submission(program_, host_constants, on_device_, arguments, driver.traits);

  const std::scoped_lock lock(runtime_.mutex_);
  grow(runtime_.staging_, submission.staged_bytes(), driver, vulkan::Memory::kHost);
  grow(runtime_.workspace_, submission.bytes(), driver, vulkan::Memory::kDevice);
  submission.write_inputs(runtime_.staging_.data());
  runtime_.queue_.run([&](vulkan::Commands& commands) {
    submission.record(commands, runtime_.staging_, runtime_.workspace_);
  });
  submission.read_outputs(runtime_.staging_.data());
}

}  // namespace needlefish::edge
