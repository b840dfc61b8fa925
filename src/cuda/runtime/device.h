// What a GPU is made of.
#pragma once

#include <string>

namespace needlefish::cuda {

struct DeviceInfo {
  std::string name;
  int major = 0;  // The compute capability is major.minor.
  int minor = 0;
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int l2_bytes = 0;
};

// Asks the driver once for each device, and creates no context.
const DeviceInfo& device_info(int device);

}  // namespace needlefish::cuda
