// As much of the driver as the runtime uses, with the real one's rules on contexts and captures.
#include "tests/cpp/cuda/runtime/mock_driver.h"

#include <array>
#include <cstddef>
#include <cstdio>
#include <string_view>
#include <utility>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {
needlefish::test::MockDriver mock_driver;
}

namespace {

std::array<CUdevice, 2> handles{0, 1};  // A context is the address of its device's number.
thread_local CUcontext current_context = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <typename T>
CUresult give(T* out, T value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuDriverGetVersion(int* version) { return give(version, mock_driver.version); }
CUresult cuInit(unsigned) { return mock_driver.start_result; }
CUresult cuDeviceGetCount(int* count) { return give(count, mock_driver.device_count); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }

CUresult cuGetErrorName(CUresult error, const char** name) {
  return error == CUDA_ERROR_UNKNOWN ? CUDA_ERROR_INVALID_VALUE : give(name, "MOCK_ERROR");
}

CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the mock refused"); }

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, static_cast<std::size_t>(size), "Mock GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ++mock_driver.attribute_queries;
  switch (attribute) {  // An H100, then a T4.
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, device == 0 ? mock_driver.capability / 10 : 7);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, device == 0 ? mock_driver.capability % 10 : 5);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, device == 0 ? 132 : 40);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, device == 0 ? mock_driver.shared_bytes_per_sm : 1 << 16);
    default:
      return give(value, 1 << 16);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ++mock_driver.context_retains;
  return give(context, reinterpret_cast<CUcontext>(&handles.at(static_cast<std::size_t>(device))));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current_context); }

CUresult cuCtxGetDevice(CUdevice* device) {
  return current_context != nullptr ? give(device, *reinterpret_cast<CUdevice*>(current_context))
                                    : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ++mock_driver.context_switches;
  return give(&current_context, context);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return std::string_view(static_cast<const char*>(image), 4) == "\177ELF"
             ? give(library, reinterpret_cast<CUlibrary>(handles.data()))
             : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) {
  return give(kernel, reinterpret_cast<CUkernel>(library));
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  if (current_context == nullptr) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  if (mock_driver.capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  *function = reinterpret_cast<CUfunction>(kernel);
  return mock_driver.load_result;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel, CUdevice) {
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
             ? give(&mock_driver.shared_bytes, value)
             : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, mock_driver.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                            : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  mock_driver.launch_attributes = config->numAttrs;
  return mock_driver.launch_result;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
