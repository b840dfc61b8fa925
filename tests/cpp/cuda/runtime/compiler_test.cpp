#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <string>
#include <vector>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/embedded_headers.h"
#include "cuda/runtime/nvrtc_library.h"
#include "tests/cpp/cuda/runtime/support.h"

namespace needlefish::cuda {
namespace {

namespace fs = std::filesystem;
using test::fails_with;
using test::in_fresh_process;
using test::store_kernel;
using testing::HasSubstr;
using Compiler = test::RuntimeTest;

TEST_F(Compiler, GivesACubinAndTheAssemblersLog) {
  in_fresh_process([] {
    const CompiledKernel kernel = compile(store_kernel());
    EXPECT_THAT(kernel.image, testing::StartsWith("\177ELF"));
    EXPECT_THAT(kernel.log, HasSubstr("registers"));
    EXPECT_THAT(kernel.log, HasSubstr(" 0 bytes spill stores"));
  });
}

TEST_F(Compiler, LogsASpill) {
  in_fresh_process([] {
    // 1024 threads leave 64 registers each, for 96 live values.
    const std::string text = R"(
        extern "C" __global__ __launch_bounds__(1024) void crowded(volatile float* data) {
          float values[96];
          #pragma unroll
          for (int i = 0; i < 96; ++i) values[i] = data[i];
          #pragma unroll
          for (int i = 0; i < 96; ++i) data[i] = values[95 - i];
        })";
    EXPECT_THAT(compile({"crowded", text, "sm_90a"}).log,
                testing::ContainsRegex("[1-9][0-9]* bytes spill stores"));
  });
}

TEST_F(Compiler, ReportsAnErrorWithItsLog) {
  in_fresh_process([] {
    EXPECT_THAT([] { compile({"broken", "int x = undeclared_name;", "sm_90a"}); },
                fails_with("undeclared_name"));
    EXPECT_THAT([] { compile({"store", store_kernel().text, "sm_7"}); }, fails_with("sm_7"));
  });
}

TEST_F(Compiler, SeesEveryEmbeddedHeaderAndNoFile) {
  in_fresh_process([this] {
    ASSERT_FALSE(embedded_headers().empty());
    KernelSource source = store_kernel();
    for (const EmbeddedHeader& header : embedded_headers()) {
      source.text += std::string("\n#include \"") + header.name + "\"\n";
    }
    compile(source);

    fs::current_path(root());
    std::ofstream("stray.h") << "\n";
    source.text += "#include \"stray.h\"\n";
    EXPECT_THAT([&] { compile(source); }, fails_with("stray.h"));
  });
}

TEST_F(Compiler, ServesThreadsSideBySide) {
  in_fresh_process([] {
    std::vector<std::future<CompiledKernel>> results;
    for (const int value : {0, 1, 2, 3}) {
      results.push_back(std::async(std::launch::async, compile, store_kernel(value)));
    }
    int value = 0;
    for (auto& result : results) {
      const std::string cubin = result.get().image;
      EXPECT_EQ(cubin, compile(store_kernel(value++)).image);
    }
  });
}

class WheelLayout : public test::RuntimeTest, public testing::WithParamInterface<const char*> {};

TEST_P(WheelLayout, NvrtcIsFoundBesidePyTorch) {
  in_fresh_process([this] {
    const fs::path c10 = root() / "torch" / "lib" / "libc10.so";
    const fs::path expected = root() / GetParam();
    fs::create_directories(c10.parent_path());
    fs::create_directories(expected.parent_path());
    fs::copy_file(NEEDLEFISH_MOCK_DRIVER, c10);
    std::ofstream(expected) << "not opened";
    ASSERT_NE(dlopen(c10.c_str(), RTLD_LAZY), nullptr);

    unsetenv("NEEDLEFISH_NVRTC");
    EXPECT_EQ(nvrtc_path(), fs::canonical(expected));
    EXPECT_THAT(nvrtc, fails_with("NVRTC could not be opened"));
  });
}

INSTANTIATE_TEST_SUITE_P(Cuda13And12, WheelLayout,
                         testing::Values("nvidia/cu13/lib/libnvrtc.so.13",
                                         "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"));

}  // namespace
}  // namespace needlefish::cuda
