// Keeps the kernel cache's folder within a size.
#pragma once

#include <cstdint>
#include <filesystem>

namespace needlefish::cuda {

// Some ten thousand kernels. A model needs a few hundred at most.
inline constexpr std::uintmax_t kMostCacheBytes = std::uintmax_t{1} << 30;

// Removes entries and unfinished ones, least recently used first, until the rest fit. Other files
// are neither counted nor touched. Returns the bytes that are left: more, if some cannot be
// removed.
std::uintmax_t evict_down_to(const std::filesystem::path& directory, std::uintmax_t most_bytes);

}  // namespace needlefish::cuda
