#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "cuda/runtime/cache_eviction.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/nvrtc_library.h"
#include "tests/cpp/cuda/runtime/support.h"

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;
using test::in_fresh_process;
using test::store_kernel;

bool nvrtc_is_loaded() { return dlopen(nvrtc_path().c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

void expect_the_right_kernel(const KernelSource& source = store_kernel()) {
  const CompiledKernel cached = compile_cached(source);
  EXPECT_EQ(cached.image, compile(source).image);
  EXPECT_THAT(cached.log, testing::HasSubstr("registers"));
}

class KernelCache : public test::RuntimeTest {
 protected:
  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(cache()), fs::directory_iterator()};
  }

  // A second name shows whether the entry was later kept or replaced.
  void fill() const {
    expect_the_right_kernel();
    fs::remove(root() / "original");
    fs::create_hard_link(files().at(0), root() / "original");
  }
  [[nodiscard]] bool was_kept() const { return fs::equivalent(files().at(0), root() / "original"); }
};

TEST_F(KernelCache, ServesALaterProcessWithoutLoadingTheCompiler) {
  in_fresh_process([this] {
    fill();
    fs::create_symlink(nvrtc_path(), root() / "nvrtc");
  });
  in_fresh_process([this] {
    setenv("NEEDLEFISH_NVRTC", (root() / "nvrtc").c_str(), 1);
    const CompiledKernel kernel = compile_cached(store_kernel());
    EXPECT_FALSE(nvrtc_is_loaded());
    EXPECT_EQ(kernel.image, compile(store_kernel()).image);
    EXPECT_TRUE(nvrtc_is_loaded());
  });
  EXPECT_TRUE(was_kept());
}

TEST_F(KernelCache, TellsSourcesAndArchitecturesApart) {
  in_fresh_process([] {
    expect_the_right_kernel(store_kernel(1));
    expect_the_right_kernel(store_kernel(2));
    expect_the_right_kernel({"store", store_kernel(1).text, "sm_80"});
  });
  EXPECT_EQ(files().size(), 3U);
}

TEST_F(KernelCache, EvictsWhatWasUsedLeastRecently) {
  in_fresh_process([this] {
    fill();
    const fs::path used = files().at(0);
    const auto now = fs::last_write_time(used);
    fs::last_write_time(used, now - std::chrono::hours(3));
    const auto add_old_entry = [&](char digit, int hours) {
      fs::path path = cache() / (std::string(32, digit) + ".kernel");
      std::ofstream(path).put(digit);
      fs::resize_file(path, kMostCacheBytes / 2);  // Sparse, so it takes no room.
      fs::last_write_time(path, now - std::chrono::hours(hours));
      return path;
    };
    const fs::path older = add_old_entry('a', 2);
    const fs::path newer = add_old_entry('b', 1);
    compile_cached(store_kernel());
    compile_cached(store_kernel(7));
    EXPECT_FALSE(fs::exists(older));
    EXPECT_THAT(files(), testing::UnorderedElementsAre(used, newer, testing::_));
  });
}

TEST_F(KernelCache, TellsCompilersApart) {
  in_fresh_process([] { expect_the_right_kernel(); });
  in_fresh_process([] {
    setenv("NEEDLEFISH_NVRTC", NEEDLEFISH_MOCK_DRIVER, 1);
    EXPECT_THAT([] { compile_cached(store_kernel()); }, test::fails_with("nvrtcVersion"));
  });
}

TEST_F(KernelCache, ServesEightColdProcessesAtOnce) {
  std::vector<pid_t> children(8);
  for (pid_t& child : children) {
    child = test::start_process([] { expect_the_right_kernel(); });
  }
  for (const pid_t child : children) {
    EXPECT_EQ(test::wait_for(child), 0);
  }
  EXPECT_EQ(files().size(), 1U);
}

TEST_F(KernelCache, ReplacesATruncatedEntry) {
  in_fresh_process([this] {
    fill();
    const std::uintmax_t whole = fs::file_size(files().at(0));
    for (const std::uintmax_t size :
         {whole - 1, whole / 2, std::uintmax_t{32}, std::uintmax_t{0}}) {
      fs::resize_file(files().at(0), size);
      expect_the_right_kernel();
      EXPECT_GT(fs::file_size(files().at(0)), whole / 2);
    }
  });
}

TEST_F(KernelCache, ReplacesAnEntryWithAChangedByte) {
  in_fresh_process([this] {
    fill();
    std::fstream(files().at(0)).seekp(-100, std::ios::end).put('?').flush();
    expect_the_right_kernel();
    EXPECT_FALSE(was_kept());
  });
}

TEST_F(KernelCache, ReplacesAnEntryUnderAnothersName) {
  in_fresh_process([this] {
    fill();
    const fs::path first = files().at(0);
    fs::remove(first);
    expect_the_right_kernel(store_kernel(2));
    fs::rename(files().at(0), first);
    expect_the_right_kernel();
  });
}

TEST_F(KernelCache, IsPrivateAndDistrustsWhatIsNot) {
  in_fresh_process([this] {
    umask(0);
    fill();
    EXPECT_EQ(fs::status(cache()).permissions(), fs::perms::owner_all);
    EXPECT_EQ(fs::status(files().at(0)).permissions(),
              fs::perms::owner_read | fs::perms::owner_write);

    fs::permissions(files().at(0), fs::perms::others_write, fs::perm_options::add);
    expect_the_right_kernel();
    EXPECT_FALSE(was_kept());
  });
}

TEST_F(KernelCache, WorksInAReadOnlyFolder) {
  fs::create_directories(cache());
  fs::permissions(cache(), fs::perms::owner_read | fs::perms::owner_exec);
  in_fresh_process([] { expect_the_right_kernel(); });
  // Permissions do not stop root, but nobody can make a folder inside a file.
  std::ofstream(root() / "file") << "\n";
  setenv("NEEDLEFISH_CACHE_DIR", (root() / "file" / "cache").c_str(), 1);
  in_fresh_process([] { expect_the_right_kernel(); });
  fs::permissions(cache(), fs::perms::owner_all);
}

void limit_file_size() {
  const rlimit limit{.rlim_cur = 1000, .rlim_max = 1000};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

TEST_F(KernelCache, WorksOnAFullDiskAndLeavesNothing) {
  in_fresh_process([] {
    limit_file_size();
    expect_the_right_kernel();
  });
  EXPECT_TRUE(files().empty());
}

TEST_F(KernelCache, WorksAfterAKilledWriter) {
  const int status = test::wait_for(test::start_process([] {
    const rlimit nothing{};
    setrlimit(RLIMIT_CORE, &nothing);
    setrlimit(RLIMIT_FSIZE, &nothing);  // The first write brings SIGXFSZ.
    std::signal(SIGXFSZ, SIG_DFL);
    compile_cached(store_kernel());
  }));
  ASSERT_TRUE(WIFSIGNALED(status));
  ASSERT_EQ(files().size(), 1U);
  EXPECT_NE(files().at(0).extension(), ".kernel");
  in_fresh_process([] { expect_the_right_kernel(); });
  EXPECT_EQ(files().size(), 2U);
}

TEST_F(KernelCache, FollowsTheEnvironment) {
  in_fresh_process([this] {
    setenv("HOME", "/home/user", 1);
    setenv("XDG_CACHE_HOME", "/caches", 1);
    EXPECT_EQ(cache_directory(), cache());
    setenv("NEEDLEFISH_CACHE_DIR", "", 1);
    EXPECT_EQ(cache_directory(), "/caches/needlefish");
    setenv("XDG_CACHE_HOME", "relative", 1);
    EXPECT_EQ(cache_directory(), "/home/user/.cache/needlefish");
    unsetenv("HOME");
    EXPECT_EQ(cache_directory(), "");
    expect_the_right_kernel();
  });
}

}  // namespace
}  // namespace needlefish::cuda
