// The host's side of a resident kernel, which waits on the GPU for orders in a ring.
//
// A caller writes an order and spins until `done` reaches it. The kernel may leave at any time
// between two orders, and says so last of all. A caller that sees this, with its order not done,
// launches it again. So no order is lost, and the kernel never has to ask before it leaves.
#pragma once

#include <unistd.h>

#include "port.hpp"

namespace crosslane {

// In pinned memory. persistent/kernel/entry.cuh has it too.
struct Ring {
  static constexpr int kOrders = 4;

  std::atomic<uint64_t> orders[kOrders];  // each is its number << 32 | its port << 16 | its rows
  std::atomic<uint32_t> must_leave, idle_nanoseconds, stay_nanoseconds;
  std::atomic<uint32_t> launches_before;    // Stream::online_launches, at its own launch
  alignas(128) std::atomic<uint32_t> done;  // the number of the last order
  std::atomic<uint32_t> has_left;
};

// A GPU's reserved SMs, which hold one model's kernel at a time.
class Residence {
 public:
  Residence(std::shared_ptr<Stream> stream, Handle ring, double idle, double stay)
      : stream_(std::move(stream)), ring_(*reinterpret_cast<Ring*>(ring)) {
    ring_.idle_nanoseconds = idle * 1e9, ring_.stay_nanoseconds = stay * 1e9;
    ring_.has_left = 1;
    posted_ = ring_.done;
  }

  // `graph` launches the model's kernel. Returns nothing, and has run nothing, if the SMs are
  // another model's, or if some work wants the gate: it may be a guest's, in need of time slices.
  std::optional<Port::Times> run(Handle graph, uint16_t port, uint16_t rows) {
    if (is_forked()) return {};
    std::unique_lock turn(stream_->turn, std::try_to_lock);
    if (!turn || is_broken_ || evictions_ || stream_->gate->page.is_wanted(now())) return {};
    const uint32_t waiting = posted_ - ring_.done;
    if (waiting == Ring::kOrders || (graph != tenant_ && (waiting || !ring_.has_left))) return {};
    tenant_ = graph;
    const uint32_t number = ++posted_;
    ring_.orders[number % Ring::kOrders] = uint64_t(number) << 32 | uint32_t(port) << 16 | rows;
    turn.unlock();
    const double posted = now();
    await(number);
    return Port::Times{posted, posted, now()};
  }

  // Until `admit`, no order is taken. The kernel leaves once it has done those that it has.
  void evict() {
    if (is_forked()) return;
    stream_->turn.lock();
    ++evictions_;
    try {
      await(posted_);
    } catch (const std::runtime_error&) {  // each caller hears of that for itself
    }
    ring_.must_leave = 1;
  }

  void admit() {
    if (is_forked()) return;
    if (--evictions_ == 0) ring_.must_leave = 0;
    stream_->turn.unlock();
  }

  uint64_t launches() const { return launches_; }
  uint32_t orders() const { return ring_.done; }
  bool is_occupied() const { return !ring_.has_left; }

 private:
  static constexpr double kCheckEvery = 0.001;  // seconds

  // A child shares the ring with its parent, and must keep off it.
  bool is_forked() const { return getpid() != process_; }
  bool is_done(uint32_t number) const { return int32_t(ring_.done - number) >= 0; }

  void await(uint32_t number) {
    try {
      for (double checked = now(); !is_done(number);) {
        if (is_broken_) throw std::runtime_error("the resident kernel has failed");
        if (ring_.has_left) {
          relaunch(number);
        } else if (now() - checked > kCheckEvery) {
          check_on(number);
          checked = now();
        }
      }
    } catch (...) {
      is_broken_ = true;
      throw;
    }
  }

  // A kernel that faults says nothing.
  void check_on(uint32_t number) {
    const std::unique_lock turn(stream_->turn, std::try_to_lock);
    if (!turn) return;
    Visit visit(*stream_);
    if (stream_->driver.is_idle(stream_->handle) && !ring_.has_left && !is_done(number)) {
      throw std::runtime_error("the resident kernel has vanished");
    }
  }

  // Whoever has the turn for long has first seen every order done.
  void relaunch(uint32_t number) {
    const std::unique_lock turn(stream_->turn, std::try_to_lock);
    if (!turn || !ring_.has_left || is_done(number)) return;
    Visit visit(*stream_);
    ring_.has_left = 0, ring_.launches_before = stream_->online_launches.load();
    stream_->driver.launch(tenant_, stream_->handle);
    ++launches_;
  }

  const std::shared_ptr<Stream> stream_;
  Ring& ring_;
  const pid_t process_ = getpid();
  Handle tenant_ = 0;  // these three change only with the stream's turn
  uint32_t posted_ = 0;
  int evictions_ = 0;
  std::atomic<bool> is_broken_ = false;
  std::atomic<uint64_t> launches_ = 0;
};

}  // namespace crosslane
