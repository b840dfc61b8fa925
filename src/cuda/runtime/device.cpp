#include "cuda/runtime/device.h"

#include <array>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/per_device.h"

namespace needlefish::cuda {
namespace {

DeviceInfo query(CUdevice device) {
  const auto attribute = [device](CUdevice_attribute which) {
    int value = 0;
    check(driver().device_attribute(&value, which, device), "reading the GPU's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), static_cast<int>(name.size()), device),
        "reading the GPU's name");
  return {
      .name = name.data(),
      .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      .minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_multiprocessor =
          attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
  };
}

}  // namespace

const DeviceInfo& device_info(int device) { return per_device<DeviceInfo, query>(device); }

}  // namespace needlefish::cuda
