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
  decltype(&cuStreamIsCapturing) capture_status = nullptr;

  decltype(&cuGetErrorName) error_name = nullptr;
  decltype(&cuGetErrorString) error_string = nullptr;
  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDeviceGetName) device_name = nullptr;
  decltype(&cuDeviceGetAttribute) device_attribute = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context = nullptr;
  decltype(&cuCtxGetCurrent) current_context = nullptr;
  decltype(&cuCtxGetDevice) current_device = nullptr;
  decltype(&cuCtxSetCurrent) set_current_context = nullptr;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode = nullptr;
  decltype(&cuLibraryLoadData) load_library = nullptr;
  decltype(&cuLibraryGetKernel) library_kernel = nullptr;
  decltype(&cuKernelGetFunction) kernel_function = nullptr;
  decltype(&cuKernelSetAttribute) set_kernel_attribute = nullptr;
};

// Throws std::runtime_error that says what is missing: the driver, a recent one, or a GPU.
const Driver& driver();

// Throws std::runtime_error unless `result` is success. `what` names the step: "launching linear".
void check(CUresult result, const char* what);

// 12080 gives "12.8".
std::string cuda_version_name(int version);

// Throws std::invalid_argument unless this machine has a GPU of that number.
void check_device(int device);

CUdevice device_handle(int device);
CUdevice current_device();

// Gives this thread a context on the device, for a scope. One that it has is kept, since the null
// stream is that context's. Otherwise it gets the primary one, as PyTorch and the CUDA runtime do.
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
