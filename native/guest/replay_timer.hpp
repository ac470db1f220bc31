// Finds a graph whose replays are long. It is gated only at its start, so a query waits it out.
//
// One replay at a time runs between a pair of events, which a later replay reads without blocking.
// An upload or another process's time slice can stretch any one timing, so a graph must be long
// several times, and one that has once been short is not timed again.
#pragma once

#include <mutex>
#include <unordered_map>

#include "driver.hpp"
#include "warning.hpp"

namespace crosslane::guest {

// For one context.
class ReplayTimer {
 public:
  // Whether this replay is being timed. If so, call `end` once it is launched.
  bool begin(const Driver& driver, Handle graph, Handle stream) {
    if (long_replay_.is_said()) return false;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || state_ == State::kLaunching) return false;
    if (state_ == State::kRunning && !read(driver)) return false;
    if (strikes_.size() > kMostGraphs) strikes_.clear();
    if (strikes_[graph] == kShort) return false;

    const BesideCaptures beside(driver);
    if (!start_) driver.create_event(&start_, 0);
    if (!end_) driver.create_event(&end_, 0);
    driver.record(start_, stream);
    graph_ = graph;
    stream_ = stream;
    state_ = State::kLaunching;
    return true;
  }

  void end(const Driver& driver) {
    const std::lock_guard lock(mutex_);
    state_ = State::kIdle;
    const BesideCaptures beside(driver);
    driver.record(end_, stream_);
    state_ = State::kRunning;
  }

 private:
  enum class State { kIdle, kLaunching, kRunning };
  static constexpr float kLongMilliseconds = 2;
  static constexpr int kStrikes = 3, kShort = -1;
  static constexpr size_t kMostGraphs = 4096;

  // Whether the events are free for another timing.
  bool read(const Driver& driver) {
    const BesideCaptures beside(driver);
    float milliseconds;
    const int status = driver.milliseconds.status(&milliseconds, start_, end_);
    if (status == kNotReady) return false;
    state_ = State::kIdle;
    driver.milliseconds.check(status);
    int& strikes = strikes_[graph_];
    strikes = milliseconds > kLongMilliseconds ? strikes + 1 : kShort;
    if (strikes < kStrikes) return true;
    char cause[160];
    std::snprintf(cause, sizeof cause,
                  "a CUDA graph takes %.1f ms to replay, and yields only between replays; capture "
                  "shorter graphs, or none",
                  milliseconds);
    long_replay_.say(cause);
    return false;
  }

  static inline constinit Warning long_replay_{"online queries may be delayed"};

  std::mutex mutex_;
  State state_ = State::kIdle;
  Handle start_ = 0, end_ = 0, graph_ = 0, stream_ = 0;
  std::unordered_map<Handle, int> strikes_;
};

}  // namespace crosslane::guest
