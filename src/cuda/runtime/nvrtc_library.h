// Finds and opens NVRTC, NVIDIA's run-time compiler.
#pragma once

#include <nvrtc.h>

#include <filesystem>

namespace needlefish::cuda {

struct Nvrtc {
  int version = 0;  // Written as the driver's is: 12080 is 12.8.

  decltype(&nvrtcGetErrorString) error_string = nullptr;
  decltype(&nvrtcCreateProgram) create_program = nullptr;
  decltype(&nvrtcDestroyProgram) destroy_program = nullptr;
  decltype(&nvrtcCompileProgram) compile_program = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size = nullptr;
  decltype(&nvrtcGetProgramLog) log = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size = nullptr;
  decltype(&nvrtcGetCUBIN) cubin = nullptr;
  decltype(&nvrtcGetPTXSize) ptx_size = nullptr;
  decltype(&nvrtcGetPTX) ptx = nullptr;
};

// The first of: the file that NEEDLEFISH_NVRTC names, the NVRTC that this process has loaded, the
// one installed beside its PyTorch, and the one on the loader's path. Only the last is opened to
// find it. Throws std::runtime_error if there is none.
const std::filesystem::path& nvrtc_path();

const Nvrtc& nvrtc();

}  // namespace needlefish::cuda
