#include "cuda/runtime/nvrtc_library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstddef>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/symbol.h"

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

// The first library of this process whose file's name starts with `prefix`.
std::optional<fs::path> loaded_library(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    const char* found;
  } search{prefix, nullptr};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* state) {
        auto& [wanted, found] = *static_cast<Search*>(state);
        const std::string_view path = library->dlpi_name;
        if (path.substr(path.rfind('/') + 1).starts_with(wanted)) {
          found = library->dlpi_name;
        }
        return found != nullptr ? 1 : 0;
      },
      &search);
  return search.found != nullptr ? std::optional<fs::path>(search.found) : std::nullopt;
}

std::optional<fs::path> loaded_nvrtc() { return loaded_library("libnvrtc.so"); }

std::optional<fs::path> nvrtc_beside_pytorch() {
  if (const auto c10 = loaded_library("libc10.so")) {
    const fs::path packages = c10->parent_path() / ".." / "..";  // It lies in torch/lib/.
    for (const char* file :
         {"nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"}) {
      if (is_file(packages / file)) {
        return packages / file;
      }
    }
  }
  return std::nullopt;
}

std::optional<fs::path> nvrtc_on_loader_path() {
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    if (dlopen(name, RTLD_LAZY | RTLD_LOCAL) != nullptr) {
      return loaded_nvrtc();
    }
  }
  return std::nullopt;
}

fs::path find_nvrtc() {
  if (const char* named = std::getenv("NEEDLEFISH_NVRTC"); named != nullptr && *named != '\0') {
    if (!is_file(named)) {
      throw std::runtime_error(
          std::string("NVRTC was not found: NEEDLEFISH_NVRTC must name a file, got '") + named +
          "'");
    }
    return fs::canonical(named);
  }
  for (const auto find : {loaded_nvrtc, nvrtc_beside_pytorch, nvrtc_on_loader_path}) {
    if (const auto path = find()) {
      return fs::canonical(*path);
    }
  }
  throw std::runtime_error(
      "NVRTC was not found: GPU kernels are compiled by libnvrtc.so.13 or libnvrtc.so.12. Install "
      "a CUDA build of PyTorch or the CUDA toolkit, or set NEEDLEFISH_NVRTC to that file");
}

Nvrtc open_nvrtc() {
  const fs::path& path = nvrtc_path();
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) {
    throw std::runtime_error(std::string("NVRTC could not be opened: ") + dlerror());
  }

  Nvrtc api;
  decltype(&nvrtcVersion) get_version = nullptr;
  bind_symbol(library, "nvrtcVersion", get_version);
  int major = 0;
  int minor = 0;
  get_version(&major, &minor);
  api.version = (major * 1000) + (minor * 10);
  if (api.version < 12060) {
    throw std::runtime_error("NVRTC is too old: it must be 12.6 or later, but " + path.string() +
                             " is " + cuda_version_name(api.version));
  }

  bind_symbol(library, "nvrtcGetErrorString", api.error_string);
  bind_symbol(library, "nvrtcCreateProgram", api.create_program);
  bind_symbol(library, "nvrtcDestroyProgram", api.destroy_program);
  bind_symbol(library, "nvrtcCompileProgram", api.compile_program);
  bind_symbol(library, "nvrtcGetProgramLogSize", api.log_size);
  bind_symbol(library, "nvrtcGetProgramLog", api.log);
  bind_symbol(library, "nvrtcGetCUBINSize", api.cubin_size);
  bind_symbol(library, "nvrtcGetCUBIN", api.cubin);
  bind_symbol(library, "nvrtcGetPTXSize", api.ptx_size);
  bind_symbol(library, "nvrtcGetPTX", api.ptx);

  // NVRTC asks the loader for its builtins by name, which in a wheel's folder finds them only if
  // they are loaded already. If they are nowhere, compiling says so.
  const std::string builtins = "libnvrtc-builtins.so." + cuda_version_name(api.version);
  dlopen((path.parent_path() / builtins).c_str(), RTLD_LAZY | RTLD_LOCAL);
  return api;
}

}  // namespace

const fs::path& nvrtc_path() {
  static const fs::path path = find_nvrtc();
  return path;
}

const Nvrtc& nvrtc() {
  static const Nvrtc api = open_nvrtc();
  return api;
}

}  // namespace needlefish::cuda
