// "NeedlefishBackend", the delegate that ExecuTorch's runtime calls. Linking it registers it.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <new>
#include <vector>

#include "core/errors.h"
#include "edge/block_pool.h"
#include "edge/interpreter.h"

#ifdef NEEDLEFISH_HAS_VULKAN
#include "edge/vulkan_program.h"
#endif

#ifndef ET_USE_THREADPOOL
#warning "ExecuTorch was built without its thread pool, so the delegate will use one thread."
#endif

namespace needlefish::delegate {
namespace {

namespace runtime = ::executorch::runtime;
using ::executorch::aten::ScalarType;
using runtime::Error;

// In the order of edge::ElementType.
constexpr std::array kScalarTypes{ScalarType::Float,  ScalarType::Half, ScalarType::BFloat16,
                                  ScalarType::Double, ScalarType::Char, ScalarType::Byte,
                                  ScalarType::Int,    ScalarType::Long};

// ExecuTorch may be built without exceptions, so they end here, as a message and a code.
Error guarded(Error refusal, const auto& step) noexcept {
  try {
    step();
    return Error::Ok;
  } catch (const std::bad_alloc&) {
    ET_LOG(Error, "needlefish: out of memory; the method's temp allocator may be too small");
    return Error::MemoryAllocationFailed;
  } catch (const std::invalid_argument& error) {
    ET_LOG(Error, "needlefish: %s", error.what());
    return refusal;
  } catch (const std::exception& error) {
    ET_LOG(Error, "needlefish: %s", error.what());
    return Error::Internal;
  }
}

std::span<const std::byte> bytes_of(const runtime::FreeableBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.size()};
}

using DeviceProgram = std::function<void(edge::Arguments&)>;

#ifdef NEEDLEFISH_HAS_VULKAN
DeviceProgram upload(const edge::Program& program, edge::ConstantBytes constants) {
  return [uploaded = edge::VulkanProgram(program, constants, edge::VulkanRuntime::shared())](
             edge::Arguments& arguments) { uploaded.run(arguments); };
}
#else
DeviceProgram upload(const edge::Program& /*program*/, edge::ConstantBytes /*constants*/) {
  refuse("program: it was exported for vulkan, and this build lacks NEEDLEFISH_BUILD_VULKAN");
}
#endif

// A program with its constants. For the CPU they stay wherever ExecuTorch loaded or mapped them.
struct LoadedProgram {
  LoadedProgram(const runtime::FreeableBuffer& blob, const runtime::NamedDataMap* named_data)
      : program(edge::Program::parse(bytes_of(blob))) {
    for (const edge::Constant& constant : program.constants) {
      auto buffer = named_data == nullptr
                        ? runtime::Result<runtime::FreeableBuffer>(Error::NotFound)
                        : named_data->get_data(constant.key);
      require(buffer.ok(), "program: needs the constant ", Quoted{constant.key}, ", got error ",
              static_cast<int>(buffer.error()), "; if weights are in a .ptd file, load that too");
      constants.push_back(bytes_of(buffers.emplace_back(std::move(*buffer))));
    }
    edge::check_constants(program, constants);
    if (program.family() == DeviceFamily::kCpu) return;
    on_device = upload(program, constants);
    constants.clear();
    buffers.clear();
  }

  edge::Program program;
  std::vector<runtime::FreeableBuffer> buffers;
  std::vector<std::span<const std::byte>> constants;
  DeviceProgram on_device;  // Empty for the CPU.
};

// ExecuTorch passes the inputs and then the outputs, in one list.
class Values final : public edge::Arguments {
 public:
  Values(const edge::Program& program, runtime::Span<runtime::EValue*> values)
      : values_(values), inputs_(program.inputs) {
    require(values.size() == inputs_ + program.outputs.size(), "program: takes ", inputs_,
            " inputs and ", program.outputs.size(), " outputs, got ", values.size(), " in all");
  }

  [[nodiscard]] edge::Tensor input(std::size_t index) const override {
    const auto& input = tensor(index);
    const auto type = std::ranges::find(kScalarTypes, input.scalar_type());
    require(type != kScalarTypes.end(), "program: an input must have a type that layers take, got ",
            runtime::toString(input.scalar_type()));
    require(input.const_data_ptr() != nullptr || input.numel() == 0,
            "program: an input must have data, got a null pointer");
    return {input.const_data_ptr(),
            static_cast<edge::ElementType>(type - kScalarTypes.begin()),
            {input.sizes().data(), input.sizes().size()}};
  }

  void* output(std::size_t index, edge::ElementType type,
               std::span<const std::int32_t> sizes) override {
    const auto& output = tensor(inputs_ + index);
    require(output.scalar_type() == kScalarTypes[static_cast<std::size_t>(type)],
            "program: an output must be ", type, ", got ", runtime::toString(output.scalar_type()));
    require(runtime::resize_tensor(output, {sizes.data(), sizes.size()}) == Error::Ok,
            "program: an output must fit the sizes that it was exported with, got a larger x");
    return output.mutable_data_ptr();
  }

 private:
  [[nodiscard]] const ::executorch::aten::Tensor& tensor(std::size_t index) const {
    require(values_[index]->isTensor(), "program: argument ", index,
            " must be a tensor, got another value");
    const auto& found = values_[index]->toTensor();
    require(runtime::is_contiguous_dim_order(found.dim_order().data(), found.dim_order().size()),
            "program: argument ", index, " must be contiguous, got another order of dimensions");
    return found;
  }

  runtime::Span<runtime::EValue*> values_;
  std::size_t inputs_;
};

void use_thread_pool(std::int64_t count, const RangeTask& task) {
  if (!::executorch::extension::parallel_for(0, count, /*grain_size=*/1, task)) {
    throw std::runtime_error("ExecuTorch's thread pool refused a task");
  }
}

class Backend final : public runtime::BackendInterface {
 public:
  [[nodiscard]] bool is_available() const override { return true; }

  runtime::Result<runtime::DelegateHandle*> init(
      runtime::BackendInitContext& context, runtime::FreeableBuffer* blob,
      runtime::ArrayRef<runtime::CompileSpec> /*compile_specs*/) const override {
    std::unique_ptr<LoadedProgram> loaded;
    const Error error = guarded(Error::DelegateInvalidCompatibility, [&] {
      loaded = std::make_unique<LoadedProgram>(*blob, context.get_named_data_map());
    });
    blob->Free();
    if (error != Error::Ok) return error;
    return loaded.release();
  }

  Error execute(runtime::BackendExecutionContext& context, runtime::DelegateHandle* handle,
                runtime::Span<runtime::EValue*> arguments) const override {
    return guarded(Error::InvalidArgument, [&] {
      const auto& loaded = *static_cast<const LoadedProgram*>(handle);
      Values values(loaded.program, arguments);
      if (loaded.on_device) return loaded.on_device(values);
      edge::BlockPool memory([arena = context.get_temp_allocator()](std::size_t bytes) {
        return arena == nullptr ? nullptr : arena->allocate(bytes, edge::BlockPool::kAlignment);
      });
      edge::interpret(loaded.program, loaded.constants, values,
                      {.parallel_for = use_thread_pool, .memory = &memory});
    });
  }

  void destroy(runtime::DelegateHandle* handle) const override {
    delete static_cast<LoadedProgram*>(handle);
  }
};

// It fails only if the name is taken or the table is full, and loading a method then says so.
Error register_delegate() noexcept {
  static Backend backend;
  return runtime::register_backend({"NeedlefishBackend", &backend});
}

[[maybe_unused]] const Error registration = register_delegate();

}  // namespace
}  // namespace needlefish::delegate
