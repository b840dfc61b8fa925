// The CUDA driver, opened on first use so that the library also loads where there is none.
#pragma once

#include <cuda.h>

#include <string>

namespace needlefish::cuda {

struct Driver {
  int version = 0;  // The newest CUDA that it runs: 12080 is 12.8.
  int device_count = 0;

  decltype(&cuLaunchKernelEx) launch_kernel = nullptr;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map = nullptr;

  decltype(&cuGetErrorName) error_name = nullptr;
  decltype(&cuGetErrorString) error_string = nullptr;
  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDeviceGetName) device_name = nullptr;
  decltype(&cuDeviceGetAttribute) device_attribute = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context = nullptr;
  decltype(&cuCtxGetCurrent) current_context = nullptr;
  decltype(&cuCtxSetCurrent) set_current_context = nullptr;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode = nullptr;
  decltype(&cuModuleLoadData) load_module = nullptr;
  decltype(&cuModuleGetFunction) module_function = nullptr;
  decltype(&cuFuncSetAttribute) set_function_attribute = nullptr;
};

// Throws std::runtime_error that says what is missing: the driver, a recent one, or a GPU.
const Driver& driver();

// Throws std::runtime_error unless `result` is success. `what` names the step: "launching linear".
void check(CUresult result, const char* what);

// 12080 gives "12.8".
std::string cuda_version_name(int version);

// Throws std::invalid_argument unless this machine has a GPU of that number.
void check_device(int device);

// Makes the device's primary context, which PyTorch and the CUDA runtime use too, current on this
// thread for a scope. When it already is, this costs one query of the driver.
class ContextGuard {
 public:
  explicit ContextGuard(int device);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  const Driver& driver_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace needlefish::cuda
