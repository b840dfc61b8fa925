// Keeps compiled kernels on disk, so that only the first process to need one pays for it.
//
// An entry is named by a digest of the kernel's source, the built-in headers, the options and
// NVRTC's build, so an upgrade never meets a stale one. Each entry has a checksum and is published
// by an atomic rename, so no process waits for another. New folders have mode 700, and entries 600.
#pragma once

#include <filesystem>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

// The cache's folder is NEEDLEFISH_CACHE_DIR, or else needlefish/ in XDG_CACHE_HOME or in ~/.cache.
// A process that has none of them gets an empty path, and keeps nothing.
std::filesystem::path cache_directory();

// Returns the cached kernel, or else compiles it. Any number of threads and processes may share the
// cache. An entry that is damaged, or that another user could have written, is compiled again. A
// folder that cannot be written costs only time.
CompiledKernel compile_cached(const KernelSource& source);

// Compiles a kernel for a later process to find. Returns false if it was there already. Throws
// std::runtime_error if it cannot be kept.
bool compile_into_cache(const KernelSource& source);

}  // namespace needlefish::cuda
