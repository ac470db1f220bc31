// A batch's round trip through a GPU. backends/cuda/link.py draws it, and suspension.py the gate.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "../clock.hpp"
#include "../gate/gate.hpp"
#include "driver.hpp"

namespace crosslane {

constexpr unsigned kSleepsWhileWaiting = 1;  // CU_EVENT_BLOCKING_SYNC, and hipEventBlockingSync

// An offline stream is gated, unless it keeps to its own SMs. If its graphs cannot wait at the
// gate, it is paced: the host waits there before each.
enum class Role { online, gated, ungated, paced };
constexpr double kPacedPoll = 0.0002;  // seconds; well inside the shortest turn of the floor

// The stream that a lane computes on. Whoever puts work on it holds `turn`.
struct Stream {
  static constexpr size_t kLaunchesOffset = 128;  // in the marker's page

  Stream(const std::string& library, Handle context, Handle handle, Role role,
         std::shared_ptr<Gate> gate, Handle marker)
      : driver(library),
        context(context),
        handle(handle),
        role(role),
        gate(std::move(gate)),
        offline_is_still(*reinterpret_cast<volatile uint32_t*>(marker)),
        online_launches(*reinterpret_cast<std::atomic<uint32_t>*>(marker + kLaunchesOffset)) {}

  const Driver driver;
  const Handle context, handle;
  const Role role;
  const std::shared_ptr<Gate> gate;
  volatile uint32_t& offline_is_still;
  std::atomic<uint32_t>& online_launches;  // on this GPU; a resident kernel leaves for any
  std::recursive_mutex turn;
  std::atomic<int> in_flight = 0;
};

// Makes the stream's GPU the thread's current one, and then gives the thread its own back.
class Visit {
 public:
  explicit Visit(Stream& stream) : stream_(stream), before_(stream.driver.enter(stream.context)) {
    ++stream.in_flight;
  }
  ~Visit() {
    --stream_.in_flight;
    stream_.driver.leave(before_);
  }

 private:
  Stream& stream_;
  const int before_;
};

struct Mirrored {
  Handle host, device;
};

class Port {
 public:
  using Times = std::tuple<double, double, double>;

  Port(std::shared_ptr<Stream> stream, Handle copies, Handle host_in, Handle device_in,
       Handle host_out, Handle device_out)
      : stream_(std::move(stream)),
        cu_(stream_->driver),
        copies_(copies),
        in_{host_in, device_in},
        out_{host_out, device_out} {
    Visit visit(*stream_);
    for (Handle* event : {&arrived_, &started_, &ended_, &delivered_}) cu_.create_event(event, 0);
    cu_.create_event(&delivered_asleep_, kSleepsWhileWaiting);
  }

  ~Port() {
    for (Handle event : {arrived_, started_, ended_, delivered_, delivered_asleep_}) {
      cu_.destroy_event.unchecked(event);
    }
  }

  // With no bytes to copy, the graph itself reads and writes the host's buffers. Returns when the
  // graph was launched, and when the GPU started and ended it.
  Times run(Handle graph, size_t bytes_in, size_t bytes_out) {
    Visit visit(*stream_);
    try {
      return stream_->role == Role::online ? run_online(graph, bytes_in, bytes_out)
                                           : run_offline(graph, bytes_in, bytes_out);
    } catch (...) {
      // The buffers will be written again, so nothing that was submitted may still be using them.
      const Gate::Watch watch(*stream_->gate);
      std::lock_guard turn(stream_->turn);
      for (Handle stream : {stream_->handle, copies_}) cu_.await_stream.unchecked(stream);
      if (stream_->role == Role::paced) stream_->offline_is_still = 1;
      throw;
    }
  }

 private:
  Times run_online(Handle graph, size_t bytes_in, size_t bytes_out) {
    Gate& gate = *stream_->gate;
    const Gate::Hold hold(gate);
    const bool times_yield = hold.is_up() && gate.is_watched() && stream_->in_flight == 1;
    const Handle last = submit(graph, bytes_in, bytes_out);
    const double launched = now();
    ++stream_->online_launches;
    if (times_yield) gate.note_yield(time_of_yield(last));
    cu_.await_event(last);
    const double ended = now() - (last == ended_ ? 0 : seconds(ended_, last));
    return {launched, ended - seconds(started_, ended_), ended};
  }

  // Spins until the event, as waiting for it would. Returns when offline work was last seen to be
  // computing, to within the time of our own launch.
  double time_of_yield(Handle event) const {
    double seen = now();
    while (!cu_.has_happened(event)) {
      if (!stream_->offline_is_still) seen = now();
    }
    return seen;
  }

  // The host puts the copies in order. If a stream did, a copy that waits for a suspended graph
  // would block a hardware queue that an online copy may need.
  Times run_offline(Handle graph, size_t bytes_in, size_t bytes_out) {
    cu_.copy_up(in_.device, in_.host, bytes_in, copies_);
    cu_.await_stream(copies_);
    std::unique_lock turn(stream_->turn);
    std::optional<Gate::Watch> watch;
    if (stream_->role != Role::ungated) watch.emplace(*stream_->gate);
    const bool is_paced = stream_->role == Role::paced;
    if (is_paced) {
      stream_->gate->pass(kPacedPoll);
      stream_->offline_is_still = 0;
    }
    cu_.record(started_, stream_->handle);
    cu_.launch(graph, stream_->handle);
    cu_.record(delivered_asleep_, stream_->handle);
    if (!is_paced) turn.unlock();  // else a graph that is queued behind this would miss the gate
    const double launched = now();
    cu_.await_event(delivered_asleep_);
    const double ended = now();
    if (is_paced) {
      stream_->offline_is_still = 1;
      turn.unlock();
    }
    cu_.copy_down(out_.host, out_.device, bytes_out, copies_);
    cu_.await_stream(copies_);
    return {launched, ended - seconds(started_, delivered_asleep_), ended};
  }

  Handle submit(Handle graph, size_t bytes_in, size_t bytes_out) {
    const Handle compute = stream_->handle;
    std::lock_guard turn(stream_->turn);
    if (bytes_in) {
      cu_.copy_up(in_.device, in_.host, bytes_in, copies_);
      cu_.record(arrived_, copies_);
      cu_.follow(compute, arrived_, 0);
    }
    cu_.record(started_, compute);
    cu_.launch(graph, compute);
    cu_.record(ended_, compute);
    if (!bytes_out) return ended_;
    cu_.follow(copies_, ended_, 0);
    cu_.copy_down(out_.host, out_.device, bytes_out, copies_);
    // Spinning wakes sooner. Behind another batch that gains nothing, and takes a core.
    const Handle delivered = stream_->in_flight > 1 ? delivered_asleep_ : delivered_;
    cu_.record(delivered, copies_);
    return delivered;
  }

  double seconds(Handle from, Handle to) const {
    float milliseconds;
    cu_.milliseconds(&milliseconds, from, to);
    return milliseconds / 1e3;
  }

  const std::shared_ptr<Stream> stream_;
  const Driver& cu_;
  const Handle copies_;
  const Mirrored in_, out_;
  Handle arrived_ = 0, started_ = 0, ended_ = 0, delivered_ = 0, delivered_asleep_ = 0;
};

}  // namespace crosslane
