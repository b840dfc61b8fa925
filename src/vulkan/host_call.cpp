#include "vulkan/host_call.h"

#include <vector>

#include "vulkan/linear.h"

namespace needlefish::vulkan {

void run_from_host(Queue& queue, const needlefish::LinearCall& call,
                   const std::optional<Tiling>& tiling) {
  const WeightInfo& info = call.weight.layout.info;
  const int size = size_of(call.x.type);
  const auto y_bytes =
      static_cast<std::size_t>(call.x.rows * output_columns(info.n, call.activation) * size);
  std::vector<DeviceBuffer> buffers;
  const auto upload = [&](const void* data, std::size_t bytes) {
    if (data == nullptr) return BufferRange{};
    return buffers.emplace_back(queue.upload({static_cast<const std::byte*>(data), bytes})).range();
  };
  Call on_device{{.x = upload(call.x.data, call.x.rows * info.k * size),
                  .type = call.x.type,
                  .rows = call.x.rows,
                  .layout = call.weight.layout,
                  .weight = upload(call.weight.bytes.data(), call.weight.bytes.size()),
                  .y = upload(call.y, y_bytes),  // What the kernels miss then stays as it was.
                  .bias = upload(call.bias, info.n * size),
                  .activation = call.activation,
                  .residual = upload(call.residual, y_bytes)}};
  if (call.norm) on_device.norm = {upload(call.norm->weight, info.k * size), call.norm->epsilon};
  on_device.tiling = tiling;
  const DeviceBuffer scratch(queue.driver(), scratch_bytes(on_device, queue.driver().traits),
                             Memory::kDevice);
  on_device.scratch = scratch.range();
  queue.run([&](Commands& commands) { record_linear(commands, on_device); });
  queue.download(on_device.y, {static_cast<std::byte*>(call.y), y_bytes});
}

}  // namespace needlefish::vulkan
