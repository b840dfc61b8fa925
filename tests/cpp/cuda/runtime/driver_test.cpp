#include <dlfcn.h>

#include <stdexcept>
#include <thread>

#include "cuda/launch/launcher.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/module.h"
#include "cuda/runtime/nvrtc_library.h"
#include "tests/cpp/cuda/runtime/mock_driver.h"
#include "tests/cpp/cuda/runtime/support.h"

namespace needlefish::cuda {
namespace {

using test::fails_with;
using test::in_fresh_process;
using test::MockDriver;
using test::with_mock_driver;
using Machine = test::RuntimeTest;

CUcontext current_context() {
  CUcontext context = nullptr;
  check(driver().current_context(&context), "reading the context");
  return context;
}

TEST_F(Machine, WithoutADriverSaysSo) {
  if (test::wait_for(test::start_process(
          [] { _exit(dlopen("libcuda.so.1", RTLD_LAZY) != nullptr ? 0 : 1); })) == 0) {
    GTEST_SKIP() << "this machine has an NVIDIA driver";
  }
  in_fresh_process([] { EXPECT_THAT([] { device_info(0); }, fails_with("no NVIDIA driver")); });
}

TEST_F(Machine, WithAnOldDriverNamesBothVersions) {
  with_mock_driver([](MockDriver& mock) {
    mock.version = 11080;
    EXPECT_THAT(driver, fails_with("must support CUDA 12.0 or later, but supports 11.8"));
  });
}

TEST_F(Machine, WithoutAGpuSaysSo) {
  with_mock_driver([](MockDriver& mock) {
    mock.start_result = CUDA_ERROR_NO_DEVICE;
    EXPECT_THAT(driver, fails_with("no GPU was found"));
    mock.start_result = CUDA_SUCCESS;
    mock.device_count = 0;
    EXPECT_THAT(driver, fails_with("no GPU was found"));
  });
}

TEST_F(Machine, WithABrokenDriverGivesItsReason) {
  with_mock_driver([](MockDriver& mock) {
    mock.start_result = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    EXPECT_THAT(driver, fails_with("starting the NVIDIA driver failed: the mock refused"));
    mock.start_result = CUDA_ERROR_UNKNOWN;
    EXPECT_THAT(driver, fails_with("CUDA error 999"));
  });
}

TEST_F(Machine, WithoutNvrtcSaysSo) {
  with_mock_driver([](MockDriver&) {
    const auto load = [] { load_kernel(test::store_kernel(), 0); };
    setenv("NEEDLEFISH_NVRTC", "/no/such/libnvrtc.so.13", 1);
    EXPECT_THAT(load, fails_with("NVRTC was not found"));
    setenv("NEEDLEFISH_NVRTC", NEEDLEFISH_MOCK_DRIVER, 1);
    EXPECT_THAT(load, fails_with("nvrtcVersion"));
  });
}

TEST_F(Machine, WithADriverOlderThanNvrtcSaysSo) {
  with_mock_driver([](MockDriver& mock) {
    mock.version = 12000;
    mock.load_result = CUDA_ERROR_INVALID_IMAGE;
    const ContextGuard guard(0);
    EXPECT_THAT([] { load_kernel(test::store_kernel(), 0); },
                fails_with(nvrtc().version >= 13000 ? "driver is too old: it supports CUDA 12.0"
                                                    : "loading store for sm_90a failed"));
  });
}

TEST_F(Machine, DescribesEachGpuOnce) {
  with_mock_driver([](MockDriver& mock) {
    EXPECT_EQ(device_info(0).multiprocessors, 132);
    EXPECT_EQ(device_info(1).name, "Mock GPU 1");
    const int queries = mock.attribute_queries;
    EXPECT_EQ(device_info(1).major, 7);
    EXPECT_EQ(device_info(1).minor, 5);
    EXPECT_EQ(mock.attribute_queries, queries);
    EXPECT_EQ(mock.context_retains, 0);
  });
}

TEST_F(Machine, RefusesAGpuThatItLacks) {
  with_mock_driver([](MockDriver&) {
    EXPECT_THAT([] { device_info(2); }, testing::ThrowsMessage<std::invalid_argument>(
                                            testing::HasSubstr("from 0 to 1, got 2")));
    EXPECT_THROW(ContextGuard(-1), std::invalid_argument);
  });
}

TEST_F(Machine, GuardSwitchesContextOnlyWhenItMust) {
  with_mock_driver([](MockDriver& mock) {
    const ContextGuard outer(0);
    CUcontext first = current_context();
    ASSERT_NE(first, nullptr);
    {
      const ContextGuard same(0);
      EXPECT_EQ(mock.context_switches, 1);
      const ContextGuard other(1);
      EXPECT_NE(current_context(), first);
    }
    EXPECT_EQ(current_context(), first);

    std::thread([first] {
      {
        const ContextGuard guard(0);
        EXPECT_EQ(current_context(), first);
      }
      EXPECT_EQ(current_context(), nullptr);
    }).join();
    EXPECT_EQ(mock.context_retains, 2);
  });
}

TEST_F(Machine, GuardKeepsTheCallersOwnContextOnThatGpu) {
  with_mock_driver([](MockDriver& mock) {
    CUdevice device = 1;
    auto* const own = reinterpret_cast<CUcontext>(&device);
    driver().set_current_context(own);
    const ContextGuard same(1);
    EXPECT_EQ(current_context(), own);
    EXPECT_EQ(mock.context_retains, 0);
    const ContextGuard other(0);
    EXPECT_EQ(current_device(), 0);
  });
}

TEST_F(Machine, OverlapsLaunchesOnlyIfTheDriverCanCaptureThat) {
  for (const int version : {12020, 12030}) {
    with_mock_driver([version](MockDriver& mock) {
      mock.version = version;
      launch(nullptr, {1, 32}, nullptr, architecture_named("sm_90"), {});
      EXPECT_EQ(mock.launch_attributes, version == 12030 ? 1 : 0);
    });
  }
}

TEST_F(Machine, NamesAContextThatRefusesClusters) {
  with_mock_driver([](MockDriver& mock) {
    mock.launch_result = CUDA_ERROR_INVALID_CLUSTER_SIZE;
    const LaunchShape shape{.blocks = 8, .threads = 32, .cluster = 4};
    EXPECT_THAT([&] { launch(nullptr, shape, nullptr, architecture_named("sm_90"), {}); },
                fails_with("cannot run clusters of 4 blocks"));
  });
}

TEST_F(Machine, LoadsAKernelDuringACaptureAndRestoresItsMode) {
  with_mock_driver([](MockDriver& mock) {
    mock.capturing = true;
    const ContextGuard guard(0);
    EXPECT_NE(load_kernel(test::store_kernel(), 200'000), nullptr);
    EXPECT_EQ(mock.shared_bytes, 200'000);

    mock.load_result = CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT_THAT([] { load_kernel(test::store_kernel(), 0); },
                fails_with("loading store for sm_90a failed"));

    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().exchange_capture_mode(&mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

}  // namespace
}  // namespace needlefish::cuda
