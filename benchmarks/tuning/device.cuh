// The sweep's memory and timer, on CUDA's runtime.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

namespace needlefish::tuning {

using Clock = std::chrono::steady_clock;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Free {
  void operator()(void* data) const { cudaFree(data); }
};

template <class T>
using DeviceArray = std::unique_ptr<T[], Free>;

template <class T>
DeviceArray<T> allocate(std::size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return DeviceArray<T>(static_cast<T*>(data));
}

template <class T>
DeviceArray<T> upload(const std::vector<T>& values) {
  DeviceArray<T> data = allocate<T>(values.size());
  check(cudaMemcpy(data.get(), values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  return data;
}

static __global__ void tiny(float* value) { value[threadIdx.x] += 1; }

// The median time of `call`, and of the tiny kernel after it, in a graph of many. The graph is made
// at once, and runs no sooner than `start`.
template <class Call>
double time_calls(cudaStream_t stream, int calls, int replays, Clock::time_point start, Call call) {
  static const DeviceArray<float> counter = allocate<float>(32);
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < calls; ++i) {
    call(i);
    tiny<<<1, 32, 0, stream>>>(counter.get());
  }
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  std::vector<cudaEvent_t> events(replays + 1);
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  std::this_thread::sleep_until(start);
  for (cudaEvent_t event : events) {
    check(cudaGraphLaunch(executable, stream));
    check(cudaEventRecord(event, stream));
  }
  check(cudaStreamSynchronize(stream));
  std::vector<float> milliseconds(replays);
  for (int i = 0; i < replays; ++i) {
    check(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]));
  }
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  std::ranges::sort(milliseconds);
  return milliseconds[replays / 2] * 1e3 / calls;
}

}  // namespace needlefish::tuning
