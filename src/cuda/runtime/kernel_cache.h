// Keeps compiled kernels on disk, so that only the first process to need one pays for it.
#pragma once

#include <filesystem>

#include "cuda/kernel_source.h"
#include "cuda/runtime/compiler.h"

namespace needlefish::cuda {

// NEEDLEFISH_CACHE_DIR, or else needlefish/ in XDG_CACHE_HOME or in ~/.cache. Empty for a process
// that has none of them, which then keeps nothing.
std::filesystem::path cache_directory();

// As compile(). Any number of threads and processes may share the cache. An entry that is damaged
// or that another user could have written is compiled again; a folder that cannot be written costs
// only time.
CompiledKernel compile_cached(const KernelSource& source);

// For a later process to find. Returns false if it was there already. Throws std::runtime_error if
// it cannot be kept.
bool compile_into_cache(const KernelSource& source);

}  // namespace needlefish::cuda
