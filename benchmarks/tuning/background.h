// Threads for the work of the host, which give way to the one that feeds the GPU.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace needlefish::tuning {

// Starts jobs in order. Those that have not started when it ends never do.
class Background {
 public:
  Background() {
    const unsigned count = std::max(std::thread::hardware_concurrency(), 2U) - 1;
    for (unsigned i = 0; i < count; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  ~Background() {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

  template <class Job>
  auto run(Job job) {
    std::packaged_task<decltype(job())()> task(std::move(job));
    auto result = task.get_future();
    const std::lock_guard lock(mutex_);
    jobs_.emplace_back(std::move(task));
    has_jobs_.notify_one();
    return result;
  }

 private:
  void work(const std::stop_token& stop) {
    constexpr int kLowestPriority = 19;
    setpriority(PRIO_PROCESS, gettid(), kLowestPriority);
    while (true) {
      std::unique_lock lock(mutex_);
      has_jobs_.wait(lock, stop, [&] { return !jobs_.empty(); });
      if (stop.stop_requested()) return;
      std::packaged_task<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any has_jobs_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest does.
};

}  // namespace needlefish::tuning
