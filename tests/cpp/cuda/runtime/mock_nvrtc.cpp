// A compiler that takes no time, for tests of which kernels are compiled. An image is its source.
#include <nvrtc.h>

#include <cstddef>
#include <string>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): nvrtc.h has its own style.
namespace {

std::string& image_of(nvrtcProgram program) { return *reinterpret_cast<std::string*>(program); }

template <typename T>
nvrtcResult give(T* out, T value) {
  *out = value;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  return give(minor, 0);
}

const char* nvrtcGetErrorString(nvrtcResult) { return "the mock refused"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char*, int,
                               const char* const*, const char* const*) {
  return give(program,
              reinterpret_cast<nvrtcProgram>(new std::string("\177ELF" + std::string(text))));
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &image_of(*program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, std::size_t* size) { return give(size, 1UL); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return give(log, '\0'); }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  return give(size, image_of(program).size());
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  image_of(program).copy(image, std::string::npos);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, std::size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* image) { return nvrtcGetCUBIN(program, image); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
