// The thread that waits for the runtime to open the driver, and then follows the gates.
#pragma once

#include <signal.h>
#include <sys/prctl.h>

#include <thread>

#include "../clock.hpp"
#include "follower.hpp"

namespace crosslane::amd {

// Once it is destroyed, every queue runs.
class Watcher {
 public:
  explicit Watcher(const Setup& setup) : thread_([this, setup] { run(setup); }) {}

  ~Watcher() {
    is_ending_ = true;
    thread_.join();
  }

 private:
  static constexpr double kLongestPause = 0.5;  // seconds between searches

  void run(const Setup& setup) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    prctl(PR_SET_NAME, "crosslane-amd");
    prctl(PR_SET_TIMERSLACK, 1000);  // nanoseconds; the default would add half to each poll
    try {
      if (const auto kfd = await_runtime(setup)) follow(*kfd, setup);
    } catch (const std::exception& error) {
      ungated.say(error.what());
    }
  }

  // A search reads every open file's name, and a forked data loader has many and never uses a GPU.
  // So searches are spaced to take about a hundredth of the time.
  std::unique_ptr<Kfd> await_runtime(const Setup& setup) {
    for (double next = 0; !is_ending_;) {
      if (const double start = now(); start >= next) {
        if (auto kfd = Kfd::attach(setup.device)) return kfd;
        next = start + std::min(100 * (now() - start), kLongestPause);
      }
      std::this_thread::sleep_for(std::chrono::duration<double>(Follower::kTick));
    }
    return nullptr;
  }

  void follow(Kfd& kfd, const Setup& setup) {
    Follower follower(kfd, setup);
    for (bool has_news = false; !is_ending_;) {
      has_news = kfd.wait_for_news(follower.step(now(), has_news));
    }
  }

  std::atomic<bool> is_ending_ = false;
  std::thread thread_;
};

}  // namespace crosslane::amd
