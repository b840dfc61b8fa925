// What the tests of the driver, the compiler and the kernel cache share.
#pragma once

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

#include "cuda/runtime/kernel_source.h"
#include "tests/cpp/cuda/runtime/mock_driver.h"

namespace needlefish::test {

inline cuda::KernelSource store_kernel(int value = 1) {
  return {.entry = "store",
          .text = "extern \"C\" __global__ void store(int* out) { *out = " + std::to_string(value) +
                  "; }",
          .architecture = "sm_90a"};
}

inline auto fails_with(const char* text) {
  return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(text));
}

// Starts `body` in a child process, which succeeds if all its expectations hold. The driver and
// NVRTC are found once in a process, so these tests never touch either outside a child.
template <typename Body>
pid_t start_process(const Body& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    [&] { ASSERT_NO_THROW(body()); }();
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  return child;
}

inline int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

template <typename Body>
void in_fresh_process(const Body& body) {
  EXPECT_EQ(wait_for(start_process(body)), 0);
}

// Once the mock is loaded, the loader gives it to whoever asks for libcuda.so.1.
template <typename Body>
void with_mock_driver(const Body& body) {
  in_fresh_process([&] {
    void* library = dlopen(NEEDLEFISH_MOCK_DRIVER, RTLD_NOW);
    ASSERT_NE(library, nullptr) << dlerror();
    body(*static_cast<MockDriver*>(dlsym(library, "mock_driver")));
  });
}

// Gives each test an empty kernel cache.
class RuntimeTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "needlefish-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
    setenv("NEEDLEFISH_CACHE_DIR", cache().c_str(), 1);
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  [[nodiscard]] const std::filesystem::path& root() const { return root_; }
  [[nodiscard]] std::filesystem::path cache() const { return root_ / "new" / "cache"; }

 private:
  std::filesystem::path root_;
};

}  // namespace needlefish::test
