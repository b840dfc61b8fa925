// The state of the stand-in for libcuda.so.1, which tests set and read.
#pragma once

#include <cuda.h>

namespace needlefish::test {

struct MockDriver {
  int version = 13000;
  int device_count = 2;
  CUresult start_result = CUDA_SUCCESS;
  CUresult load_result = CUDA_SUCCESS;
  CUresult launch_result = CUDA_SUCCESS;
  bool capturing = false;
  int capability = 90;  // Of the first GPU.
  int shared_bytes_per_sm = 228 * 1024;

  int context_retains = 0;
  int context_switches = 0;
  int attribute_queries = 0;
  int shared_bytes = 0;
  unsigned launch_attributes = 0;
};

}  // namespace needlefish::test
