#include "cuda/runtime/cache_eviction.h"

#include <algorithm>
#include <string_view>
#include <system_error>
#include <vector>

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;

struct Entry {
  fs::path path;
  fs::file_time_type used;
  std::uintmax_t bytes;
};

// The digest, ".kernel", and while it is being written a dot and six characters.
bool is_entry_name(std::string_view name) {
  constexpr std::size_t kDigits = 32;
  if (name.find_first_not_of("0123456789abcdef") != kDigits) return false;
  const std::string_view rest = name.substr(kDigits);
  constexpr std::string_view kUnfinished = ".kernel.XXXXXX";
  return rest == ".kernel" || (rest.starts_with(".kernel.") && rest.size() == kUnfinished.size());
}

// Another process may be removing the same files, so one that has gone is no error.
std::vector<Entry> list_entries(const fs::path& directory) {
  std::vector<Entry> entries;
  std::error_code unlisted;
  for (fs::directory_iterator file(directory, unlisted), end; file != end;
       file.increment(unlisted)) {
    if (!is_entry_name(file->path().filename().native())) continue;
    std::error_code gone;
    const std::uintmax_t bytes = file->file_size(gone);
    if (!gone) entries.push_back({file->path(), file->last_write_time(gone), bytes});
  }
  return entries;
}

}  // namespace

std::uintmax_t evict_down_to(const fs::path& directory, std::uintmax_t most_bytes) {
  std::vector<Entry> entries = list_entries(directory);
  std::uintmax_t total = 0;
  for (const Entry& entry : entries) total += entry.bytes;
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= most_bytes && most_bytes != 0) break;
    std::error_code refused;
    fs::remove(entry.path, refused);
    if (!refused) total -= entry.bytes;
  }
  return total;
}

}  // namespace needlefish::cuda
