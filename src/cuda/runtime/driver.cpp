#include "cuda/runtime/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "core/errors.h"
#include "cuda/runtime/per_device.h"
#include "cuda/runtime/symbol.h"

namespace needlefish::cuda {
namespace {

constexpr int kOldestVersion = 12000;  // The first with tensor maps.

void check_with(const Driver& api, CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) {
    return;
  }
  const char* name = nullptr;
  const char* meaning = nullptr;
  const bool known = api.error_name(result, &name) == CUDA_SUCCESS &&
                     api.error_string(result, &meaning) == CUDA_SUCCESS;
  throw std::runtime_error(
      std::string(what) + " failed: " +
      (known ? std::string(meaning) + " (" + name + ")" : "CUDA error " + std::to_string(result)));
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw std::runtime_error(std::string("no NVIDIA driver was found (") + dlerror() + ")");
  }

  // The version comes first, because an old driver lacks some of the other functions.
  Driver api;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  bind_symbol(library, "cuDriverGetVersion", get_version);
  bind_symbol(library, "cuGetErrorName", api.error_name);
  bind_symbol(library, "cuGetErrorString", api.error_string);
  check_with(api, get_version(&api.version), "reading the NVIDIA driver's version");
  if (api.version < kOldestVersion) {
    throw std::runtime_error("the NVIDIA driver is too old: it must support CUDA " +
                             cuda_version_name(kOldestVersion) + " or later, but supports " +
                             cuda_version_name(api.version));
  }

  decltype(&cuInit) initialize = nullptr;
  decltype(&cuDeviceGetCount) count_devices = nullptr;
  bind_symbol(library, "cuInit", initialize);
  bind_symbol(library, "cuDeviceGetCount", count_devices);
  bind_symbol(library, "cuLaunchKernelEx", api.launch_kernel);
  bind_symbol(library, "cuTensorMapEncodeTiled", api.encode_tensor_map);
  bind_symbol(library, "cuStreamIsCapturing", api.capture_status);
  bind_symbol(library, "cuDeviceGet", api.get_device);
  bind_symbol(library, "cuDeviceGetName", api.device_name);
  bind_symbol(library, "cuDeviceGetAttribute", api.device_attribute);
  bind_symbol(library, "cuDevicePrimaryCtxRetain", api.retain_primary_context);
  bind_symbol(library, "cuCtxGetCurrent", api.current_context);
  bind_symbol(library, "cuCtxGetDevice", api.current_device);
  bind_symbol(library, "cuCtxSetCurrent", api.set_current_context);
  bind_symbol(library, "cuThreadExchangeStreamCaptureMode", api.exchange_capture_mode);
  bind_symbol(library, "cuLibraryLoadData", api.load_library);
  bind_symbol(library, "cuLibraryGetKernel", api.library_kernel);
  bind_symbol(library, "cuKernelGetFunction", api.kernel_function);
  bind_symbol(library, "cuKernelSetAttribute", api.set_kernel_attribute);

  if (const CUresult started = initialize(0); started != CUDA_ERROR_NO_DEVICE) {
    check_with(api, started, "starting the NVIDIA driver");
    check_with(api, count_devices(&api.device_count), "counting the GPUs");
  }
  if (api.device_count == 0) {
    throw std::runtime_error(
        "no GPU was found: the NVIDIA driver sees none, or CUDA_VISIBLE_DEVICES hides them all");
  }
  return api;
}

// The context is never released, because its kernels serve until the process ends.
CUcontext retain_primary_context(CUdevice device) {
  CUcontext context = nullptr;
  check(driver().retain_primary_context(&context, device), "opening the GPU's context");
  return context;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) {
    check_with(driver(), result, what);
  }
}

std::string cuda_version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

void check_device(int device) {
  const int count = driver().device_count;
  require(device >= 0 && device < count, "the GPU's number must be from 0 to ", count - 1, ", got ",
          device);
}

CUdevice device_handle(int device) {
  check_device(device);
  CUdevice handle = 0;
  check(driver().get_device(&handle, device), "opening the GPU");
  return handle;
}

CUdevice current_device() {
  CUdevice device = 0;
  check(driver().current_device(&device), "reading the current CUDA context's GPU");
  return device;
}

ContextGuard::ContextGuard(int device) : driver_(driver()) {
  check(driver_.current_context(&previous_), "reading the current CUDA context");
  if (previous_ != nullptr && current_device() == device_handle(device)) return;
  CUcontext primary = per_device<CUcontext, retain_primary_context>(device);
  check(driver_.set_current_context(primary), "switching the CUDA context");
  switched_ = true;
}

ContextGuard::~ContextGuard() {
  if (switched_) {
    driver_.set_current_context(previous_);
  }
}

}  // namespace needlefish::cuda
