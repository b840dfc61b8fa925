#include "cuda/runtime/compiler.h"

#include <cstddef>
#include <stdexcept>

#include "cuda/runtime/embedded_headers.h"
#include "cuda/runtime/nvrtc_library.h"

namespace needlefish::cuda {
namespace {

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(std::string("NVRTC failed: ") + nvrtc().error_string(result));
  }
}

class Program {
 public:
  explicit Program(const KernelSource& source) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedHeader& header : embedded_headers()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    check(api_.create_program(&program_, source.text.c_str(), (source.entry + ".cu").c_str(),
                              static_cast<int>(names.size()), texts.data(), names.data()));
  }
  ~Program() { api_.destroy_program(&program_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  nvrtcResult compile(const std::vector<std::string>& options) {
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) {
      pointers.push_back(option.c_str());
    }
    return api_.compile_program(program_, static_cast<int>(pointers.size()), pointers.data());
  }

  [[nodiscard]] std::string log() const {
    std::size_t size = 0;
    check(api_.log_size(program_, &size));
    std::string text(size, '\0');
    check(api_.log(program_, text.data()));
    std::erase(text, '\0');
    return text;
  }

  [[nodiscard]] std::string image(bool as_ptx) const {
    std::size_t size = 0;
    check((as_ptx ? api_.ptx_size : api_.cubin_size)(program_, &size));
    std::string bytes(size, '\0');
    check((as_ptx ? api_.ptx : api_.cubin)(program_, bytes.data()));
    return bytes;
  }

 private:
  const Nvrtc& api_ = nvrtc();
  nvrtcProgram program_ = nullptr;
};

}  // namespace

std::vector<std::string> compiler_options(const KernelSource& source) {
  return {
      "--gpu-architecture=" + source.architecture,
      "--std=c++20",
      "--device-as-default-execution-space",  // So that layout/ is plain C++.
      "--no-source-include",                  // Never a file of the working directory.
      "--minimal",  // Saves parsing the declarations of textures and the like.
      "--ptxas-options=--verbose",
  };
}

CompiledKernel compile(const KernelSource& source) {
  std::vector<std::string> options = compiler_options(source);
  if (nvrtc().version >= 12090) {
    options.emplace_back("--no-cache");  // NVRTC's own cache starts the driver and keeps no log.
  }

  Program program(source);
  if (const nvrtcResult result = program.compile(options); result != NVRTC_SUCCESS) {
    throw std::runtime_error("compiling " + source.entry + " for " + source.architecture +
                             " failed with " + nvrtc().error_string(result) + ":\n" +
                             program.log());
  }
  return {.image = program.image(source.architecture.starts_with("compute_")),
          .log = program.log()};
}

}  // namespace needlefish::cuda
