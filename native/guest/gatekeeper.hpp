// Puts a wait for the gate ahead of each launch.
//
// A kernel's launch takes no lock and allocates nothing. Threads that race at a context's first
// launch may each set it up, which costs a page and does no harm.
#pragma once

#include <array>

#include "driver.hpp"
#include "launch.hpp"
#include "list.hpp"
#include "replay_timer.hpp"
#include "watched_gate.hpp"

namespace crosslane::guest {

class Gatekeeper {
 public:
  void exempt(Handle stream) {
    if (!is_exempt(stream)) exempt_[bucket(stream)].add(stream);
  }

  // Returns the timer to end after the launch, if there is one. Throws if it is left ungated.
  ReplayTimer* before(const Driver& driver, const Call& call, Launch launch) {
    if (!call.context || is_exempt(launch.stream)) return nullptr;
    Context* context = contexts_.find([&](const Context& c) { return c.id == call.context_id; });
    if (!context) {
      if (!driver.may_add_to(launch.stream)) return nullptr;
      context = &set_up(driver, call.context_id);
    }
    if (!context->gate) return nullptr;

    context->gate->note_launch();
    const bool is_served = context->gate->is_served();
    if (!(is_served || launch.graph) || !driver.may_add_to(launch.stream)) return nullptr;
    if (is_served) driver.wait(launch.stream, context->word, 0, kWaitUntilEqual);
    const bool is_timed = launch.graph && context->timer.begin(driver, launch.graph, launch.stream);
    return is_timed ? &context->timer : nullptr;
  }

  // For a forked child, which has neither the contexts nor the watchdogs.
  void forget_devices() {
    contexts_.forget();
    gates_.forget();
  }

 private:
  struct Context {
    Context(uint32_t id, WatchedGate* gate, Handle word) : id(id), gate(gate), word(word) {}

    const uint32_t id;        // a reset context keeps its handle, but not this
    WatchedGate* const gate;  // null if it could not be set up
    const Handle word;
    ReplayTimer timer;
  };

  static constexpr size_t kBuckets = 509;  // a prime, since handles are aligned
  static size_t bucket(Handle stream) { return stream % kBuckets; }

  bool is_exempt(Handle stream) const {
    return exempt_[bucket(stream)].find([&](Handle other) { return other == stream; });
  }

  Context& set_up(const Driver& driver, uint32_t id) {
    try {
      const BesideCaptures beside(driver);
      WatchedGate& gate = current_gate(driver);
      void* page = gate.map_again();
      Handle word;
      driver.register_memory(page, GatePage::kBytes, kPortableAndMapped);
      driver.device_address(&word, page, 0);
      return contexts_.add(id, &gate, word);
    } catch (...) {
      contexts_.add(id, nullptr, 0);
      throw;
    }
  }

  WatchedGate& current_gate(const Driver& driver) {
    int device;
    unsigned char uuid[16];
    driver.current_device(&device);
    driver.device_uuid(uuid, device);
    const std::string path = gate_path(uuid);
    WatchedGate* known = gates_.find([&](const WatchedGate& gate) { return gate.path == path; });
    return known ? *known : gates_.add(path);
  }

  std::array<List<Handle>, kBuckets> exempt_;
  List<Context> contexts_;
  List<WatchedGate> gates_;
};

}  // namespace crosslane::guest
