// A process's side of a gate: holding it, waiting at it, watching it, and counting.
//
// None of this calls a GPU's driver or takes the GIL, so nothing can stall the watchdog.
#pragma once

#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>

#include <array>
#include <climits>
#include <memory>
#include <thread>
#include <vector>

#include "../clock.hpp"
#include "mapping.hpp"

namespace crosslane {

// It must be owned by a shared_ptr.
class Gate : public std::enable_shared_from_this<Gate> {
 public:
  static constexpr double kTick = 0.02;  // seconds between the watchdog's looks

  explicit Gate(const std::string& path = "") : mapping(path), page(mapping.page()) {}

  // Online work's: the gate is up for its life, if there is offline work to suspend. Making one
  // waits, if that work is having its turn.
  class Hold {
   public:
    explicit Hold(Gate& gate) : gate_(gate), floor_(gate.floor) {
      GatePage& page = gate.page;
      double time = now();
      if (floor_ >= 1 || !page.is_wanted(time)) return;
      for (const double until = page.next_chance(time); time < until; time = now()) {
        nap(std::min(until - time, kTick));
        if (!page.is_wanted(now())) return;
      }
      ticket_ = page.raise(time);
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;

    ~Hold() {
      if (!is_up()) return;
      const double held = gate_.page.lower(ticket_, now(), floor_);
      if (gate_.sleepers_) gate_.wake(1);  // which wakes the rest, on its own time
      gate_.count(held, gate_.yielded_at_ - ticket_.raised);
    }

    bool is_up() const { return ticket_.raised != 0; }

   private:
    Gate& gate_;
    const double floor_;
    Ticket ticket_;
  };

  // Offline work's: for its life the gate is wanted, and leases are expired.
  class Watch {
   public:
    explicit Watch(Gate& gate) : gate_(gate) {
      gate.page.want(now() + 3 * kTick);
      const int inherited = gate.watches_;  // in a forked child, from threads that it does not have
      if (gate.watched_in_.exchange(process_) != process_) gate.watches_ -= inherited;
      ++gate.watches_;
      try {
        gate.start_watchdog();
      } catch (...) {
        --gate.watches_;
        throw;
      }
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() {
      if (process_ == getpid()) --gate_.watches_;
    }

   private:
    Gate& gate_;
    const pid_t process_ = getpid();
  };

  // Offline work on the host calls this between tiles, inside a Watch. It sleeps until the gate is
  // down. A holder in another process wakes nobody, so it also looks every `poll` seconds.
  void pass(double poll = kTick) {
    uint32_t word = page.word;
    if (!word) return;
    note_yield(now());
    ++sleepers_;
    for (const timespec limit{0, long(poll * 1e9)}; (word = page.word);) {
      syscall(SYS_futex, &page.word, FUTEX_WAIT_PRIVATE, word, &limit);
    }
    if (--sleepers_) wake(INT_MAX);
  }

  // This process's offline work stopped at `time`. The latest in a hold is its time to yield.
  void note_yield(double time) { yielded_at_ = time; }
  bool is_watched() const { return watches_ > 0; }

  // Of the last few thousand suspensions, in no order.
  std::vector<float> yields() const {
    return {yields_.begin(), yields_.begin() + std::min<size_t>(yield_count_, yields_.size())};
  }

  const Mapping mapping;
  GatePage& page;
  std::atomic<double> floor = 0;  // the share of the time that offline work is sure of
  std::atomic<uint64_t> suspensions = 0;
  std::atomic<double> suspended = 0;  // seconds

 private:
  static constexpr int kIdleTicks = 50;  // after which the watchdog ends

  static void nap(double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  }

  void wake(int threads) { syscall(SYS_futex, &page.word, FUTEX_WAKE_PRIVATE, threads); }

  void count(double held, double time_to_yield) {
    ++suspensions;
    suspended += held;
    if (time_to_yield >= 0) yields_[yield_count_++ % yields_.size()] = time_to_yield;
  }

  // A forked child has no watchdog, and knows it by its own id.
  void start_watchdog() {
    if (watchdog_in_.exchange(getpid()) == getpid()) return;
    try {
      std::thread([gate = shared_from_this()] { gate->keep_watch(); }).detach();
    } catch (...) {
      watchdog_in_ = 0;
      throw;
    }
  }

  void keep_watch() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    do {
      for (int idle = 0; idle < kIdleTicks; nap(kTick)) {
        idle = watches_ ? 0 : idle + 1;
        if (!idle) page.want(now() + 3 * kTick);
        page.expire(now());
      }
      watchdog_in_ = 0;
    } while (watches_ && watchdog_in_.exchange(getpid()) == 0);
  }

  std::atomic<int> watches_ = 0, sleepers_ = 0;
  std::atomic<pid_t> watchdog_in_ = 0, watched_in_ = 0;
  std::atomic<double> yielded_at_ = 0;
  std::atomic<size_t> yield_count_ = 0;
  std::array<std::atomic<float>, 4096> yields_{};
};

}  // namespace crosslane
