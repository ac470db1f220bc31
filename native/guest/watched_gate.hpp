// A guest's side of one GPU's gate, with its watchdog.
//
// A stream's wait never times out, and one may be pending at any time. So the watchdog lasts as
// long as the process, and makes no driver call, which could stall behind that very wait.
#pragma once

#include <signal.h>

#include <thread>

#include "../clock.hpp"
#include "../gate/mapping.hpp"

namespace crosslane::guest {

// It must never be destroyed.
class WatchedGate {
 public:
  explicit WatchedGate(const std::string& path)
      : path(path), mapping_(path), page_(mapping_.page()), is_served_(mapping_.is_served()) {
    std::thread([this] { keep_watch(); }).detach();
  }

  bool is_served() const { return is_served_.load(std::memory_order_relaxed); }

  void note_launch() {
    const double time = now();
    launched_.store(time, std::memory_order_relaxed);
    if (!page_.is_wanted(time)) page_.want(time + kWant);
  }

  // The same page at a new address. A registration dies with the context that made it, so each
  // context needs an address of its own.
  void* map_again() const {
    void* at = mremap(&page_, 0, GatePage::kBytes, MREMAP_MAYMOVE);
    if (at != MAP_FAILED) return at;
    throw std::runtime_error("cannot map the gate " + path + ": " + std::strerror(errno));
  }

  const std::string path;

 private:
  // In seconds. The host runs ahead of the GPU, so work lingers after its launch.
  static constexpr double kTick = 0.02, kWant = 5 * kTick, kLinger = 2;

  [[noreturn]] void keep_watch() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (;; std::this_thread::sleep_for(std::chrono::duration<double>(kTick))) {
      page_.expire(now());
      if (const double time = now(); time < launched_ + kLinger) page_.want(time + kWant);
      is_served_ = mapping_.is_served();
    }
  }

  const Mapping mapping_;
  GatePage& page_;
  std::atomic<bool> is_served_;
  std::atomic<double> launched_ = -kLinger;
};

}  // namespace crosslane::guest
