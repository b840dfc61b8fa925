// Looks up functions in the libraries that are opened at run time.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace needlefish::cuda {

template <typename Function>
void bind_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) {
    throw std::runtime_error(std::string("a CUDA library is too old or is damaged: ") + dlerror());
  }
}

}  // namespace needlefish::cuda
