// An entry is one file, named by the digest of all that decides its contents:
//
//     checksum (32 hex digits) | log | '\0' | image
//
// It is written under a temporary name and renamed, so a reader meets all of it or none. The
// checksum, of the name and the rest, catches what a crash or a full disk leaves behind.
#include "cuda/runtime/kernel_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "cuda/runtime/cache_eviction.h"
#include "cuda/runtime/embedded_headers.h"
#include "cuda/runtime/nvrtc_library.h"

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;

// FNV-1a in 128 bits. It guards against accidents; file permissions guard against other users.
class Digest {
 public:
  static constexpr std::size_t kDigits = 32;

  // The length goes in too, so that ("ab", "c") differs from ("a", "bc").
  Digest& add(std::string_view field) {
    mix(std::to_string(field.size()) + ":");
    mix(field);
    return *this;
  }

  [[nodiscard]] std::string hex() const {
    std::string digits;
    for (std::size_t digit = kDigits; digit-- > 0;) {
      digits += "0123456789abcdef"[static_cast<std::size_t>(state_ >> (4 * digit)) & 15U];
    }
    return digits;
  }

 private:
  static constexpr __uint128_t kPrime = (__uint128_t{1} << 88) + 0x13b;

  void mix(std::string_view bytes) {
    for (const char byte : bytes) {
      state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
    }
  }

  __uint128_t state_ = (__uint128_t{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
};

// The digest of what all kernels share. The compiler is known by its size and its first page, which
// holds its build ID. That tells patch releases apart, survives a reinstall, and spares a process
// whose kernels are all cached from loading 100 MB of NVRTC.
Digest toolchain_digest() {
  std::string first_page(4096, '\0');
  std::ifstream(nvrtc_path(), std::ios::binary)
      .read(first_page.data(), static_cast<std::streamsize>(first_page.size()));
  Digest digest;
  digest.add(first_page).add(std::to_string(fs::file_size(nvrtc_path())));
  for (const EmbeddedHeader& header : embedded_headers()) {
    digest.add(header.name).add(header.text);
  }
  return digest;
}

std::string entry_name(const KernelSource& source) {
  static const Digest toolchain = toolchain_digest();
  Digest digest = toolchain;
  digest.add(source.entry).add(source.text);
  for (const std::string& option : compiler_options(source)) {
    digest.add(option);
  }
  return digest.hex() + ".kernel";
}

std::string checksum(const fs::path& entry, std::string_view body) {
  return Digest().add(entry.filename().native()).add(body).hex();
}

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  ~Descriptor() {
    if (number >= 0) {
      close(number);
    }
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number;
};

// The file holds code that the process will run, so it is read only if it is this user's alone.
std::string read_private_file(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return {};
  }
  futimens(file.number, nullptr);  // Eviction goes by this time.
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  return read(file.number, bytes.data(), bytes.size()) == status.st_size ? bytes : std::string();
}

std::optional<CompiledKernel> read_entry(const fs::path& entry) {
  const std::string bytes = read_private_file(entry);
  if (bytes.size() <= Digest::kDigits) {
    return std::nullopt;
  }
  const std::string_view body = std::string_view(bytes).substr(Digest::kDigits);
  if (!bytes.starts_with(checksum(entry, body))) {
    return std::nullopt;
  }
  const std::size_t log_size = body.find('\0');
  return CompiledKernel{.image = std::string(body.substr(log_size + 1)),
                        .log = std::string(body.substr(0, log_size))};
}

void create_private_directories(const fs::path& directory) {
  fs::path ancestor;
  for (const fs::path& part : directory) {
    ancestor /= part;
    mkdir(ancestor.c_str(), S_IRWXU);  // Leaves one that exists as it is.
  }
}

// Racing writers publish the same bytes, so it does not matter whose rename is the last.
void try_to_write_entry(const fs::path& entry, const CompiledKernel& kernel) {
  create_private_directories(entry.parent_path());
  std::string temporary = entry.native() + ".XXXXXX";
  const Descriptor file(mkostemp(temporary.data(), O_CLOEXEC));  // With mode 0600.
  if (file.number < 0) {
    return;
  }
  const std::string body = kernel.log + '\0' + kernel.image;
  const std::string bytes = checksum(entry, body) + body;
  if (write(file.number, bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size()) ||
      std::rename(temporary.c_str(), entry.c_str()) != 0) {
    unlink(temporary.c_str());
  }
  evict_down_to(entry.parent_path(), kMostCacheBytes);
}

fs::path path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = path_from_environment("NEEDLEFISH_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  if (const fs::path caches = path_from_environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "needlefish";
  }
  if (const fs::path home = path_from_environment("HOME"); home.is_absolute()) {
    return home / ".cache" / "needlefish";
  }
  return {};
}

CompiledKernel compile_cached(const KernelSource& source) {
  const fs::path directory = cache_directory();
  if (directory.empty()) {
    return compile(source);
  }
  const fs::path entry = directory / entry_name(source);
  if (std::optional<CompiledKernel> cached = read_entry(entry)) {
    return *std::move(cached);
  }
  CompiledKernel kernel = compile(source);
  try_to_write_entry(entry, kernel);
  return kernel;
}

bool compile_into_cache(const KernelSource& source) {
  const fs::path directory = cache_directory();
  if (directory.empty()) {
    throw std::runtime_error("the kernel cache has no folder: set NEEDLEFISH_CACHE_DIR or HOME");
  }
  const fs::path entry = directory / entry_name(source);
  if (read_entry(entry)) {
    return false;
  }
  try_to_write_entry(entry, compile(source));
  if (!read_entry(entry)) {
    throw std::runtime_error("the kernel cache, " + directory.string() +
                             ", cannot be written, or does not keep files private to their owner");
  }
  return true;
}

}  // namespace needlefish::cuda
