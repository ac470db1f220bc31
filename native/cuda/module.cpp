// Sends a batch through a GPU and waits for it, in one call that does not hold the GIL.
// backends/cuda/link.py is the one caller, and draws what happens.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "../clock.hpp"
#include "../unlocked.hpp"
#include "driver.hpp"
#include "staging.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

constexpr unsigned kSleepsWhileWaiting = 1;  // CU_EVENT_BLOCKING_SYNC

// The stream that a lane computes on. Whoever puts work on it holds `turn`.
struct Stream {
  Stream(const std::string& library, Handle handle) : driver(library), handle(handle) {
    driver.stream_context(handle, &context);
  }

  const Driver driver;
  const Handle handle;
  Handle context = 0;
  std::mutex turn;
  std::atomic<int> in_flight = 0;
};

// Makes the stream's GPU the thread's current one, and then gives the thread its own back.
class Visit {
 public:
  explicit Visit(Stream& stream) : stream_(stream) {
    stream.driver.push_context(stream.context);
    ++stream.in_flight;
  }
  ~Visit() {
    --stream_.in_flight;
    Handle context;
    stream_.driver.pop_context.unchecked(&context);
  }

 private:
  Stream& stream_;
};

struct Mirrored {
  Handle host, device;
};

class Port {
 public:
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
  std::tuple<double, double, double> run(Handle graph, size_t bytes_in, size_t bytes_out) {
    Unlocked unlocked;
    Visit visit(*stream_);
    try {
      const Handle last = submit(graph, bytes_in, bytes_out);
      const double launched = now();
      cu_.await_event(last);
      const double ended = now() - (last == ended_ ? 0 : seconds(ended_, last));
      return {launched, ended - seconds(started_, ended_), ended};
    } catch (...) {
      // The buffers will be written again, so nothing that was submitted may still be using them.
      std::lock_guard turn(stream_->turn);
      for (Handle stream : {stream_->handle, copies_}) cu_.await_stream.unchecked(stream);
      throw;
    }
  }

 private:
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

}  // namespace

NB_MODULE(_link, m) {
  nb::set_leak_warnings(false);
  nb::class_<Stream>(m, "Stream")
      .def(nb::init<const std::string&, Handle>())
      .def("__enter__",
           [](Stream& stream) {
             Unlocked unlocked;
             stream.turn.lock();
           })
      .def("__exit__", [](Stream& stream, nb::args) { stream.turn.unlock(); });
  nb::class_<Stager>(m, "Stager")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, int>())
      .def("stage", &Stager::stage);
  nb::class_<Port>(m, "Port")
      .def(nb::init<std::shared_ptr<Stream>, Handle, Handle, Handle, Handle, Handle>())
      .def("run", &Port::run);
}

}  // namespace crosslane
