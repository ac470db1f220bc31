// Keeps this process's queues on each GPU in step with that GPU's gate. The time is passed in.
//
// Every suspension interrupts the whole GPU, so queues that have no work are left alone.
#pragma once

#include <sys/uio.h>

#include <map>
#include <optional>
#include <utility>

#include "../gate/mapping.hpp"
#include "../guest/warning.hpp"
#include "kfd.hpp"
#include "setup.hpp"

namespace crosslane::amd {

inline constinit guest::Warning ungated{"this program's GPU work may not yield to online queries"};
inline constinit guest::Warning unmoved{"the driver did not suspend or resume a GPU queue"};
inline constinit guest::Warning crowded{"this program may take reserved GPU queue slots"};

class Follower {
 public:
  // In seconds. Nothing signals that a gate has moved, so it is polled while it can.
  static constexpr double kTick = 0.02, kPoll = 0.0001, kWant = 5 * kTick, kLinger = 2;

  Follower(Kfd& kfd, const Setup& setup) : kfd_(kfd) {
    for (const Setup::Gpu& gpu : setup.gpus) gpus_[gpu.id].setup = gpu;
  }

  // Returns the seconds until the next step is due.
  double step(double now, bool has_news) {
    if (has_news || now >= next_look_) look(now);
    if (has_news) kfd_.answer_runtime();
    double pause = kTick;
    for (auto& [id, gpu] : gpus_) {
      if (!gpu.gate) continue;
      const bool is_busy = now < gpu.busy_until, is_up = is_busy && gpu.gate->page().word;
      move(gpu, is_up ? Op::kSuspend : Op::kResume, now);
      if (is_up || (is_busy && gpu.is_served)) pause = kPoll;
    }
    return pause;
  }

 private:
  struct Queue {
    std::optional<Op> last = Op::kResume;  // none after a failure, which may have done either
    double retry_at[2] = {};               // to resume, and to suspend
    uint64_t written = 0;
  };

  struct Gpu {
    Setup::Gpu setup;
    std::map<uint32_t, Queue> queues;
    std::optional<Mapping> gate;  // opened with the first queue
    bool is_used = false, is_served = false;
    double busy_until = 0;
  };

  void look(double now) {
    next_look_ = now + kTick;
    const std::vector<QueueEntry> entries = kfd_.queues();
    for (auto& [id, gpu] : gpus_) {
      list_queues(gpu, entries, now);
      if (!gpu.queues.empty() && !std::exchange(gpu.is_used, true)) open_gate(gpu);
      if (!gpu.gate) continue;
      gpu.gate->page().expire(now);
      if (now < gpu.busy_until) gpu.gate->page().want(now + kWant);
      gpu.is_served = gpu.gate->is_served();
    }
  }

  void list_queues(Gpu& gpu, const std::vector<QueueEntry>& entries, double now) {
    const auto known = std::exchange(gpu.queues, {});
    uint32_t slots = 0;
    for (const QueueEntry& entry : entries) {
      if (entry.gpu_id != gpu.setup.id) continue;
      const auto old = known.find(entry.id);
      const bool is_new = entry.exceptions & kQueueIsNew || old == known.end();
      Queue& queue = gpu.queues[entry.id] = is_new ? Queue{} : old->second;
      // Either its id has been used again, or it is called new twice and we have suspended it.
      if (is_new && old != known.end() && old->second.last != Op::kResume) queue.last.reset();
      if (has_work(entry, queue) || is_new) gpu.busy_until = now + kLinger;
      if (!gpu.setup.units || (entry.type != kCompute && entry.type != kComputeAql)) continue;
      if (is_new) kfd_.confine(entry.id, gpu.setup.units);
      if (++slots > gpu.setup.slots) crowded.say("it makes queues past GPU_MAX_HW_QUEUES");
    }
  }

  static void open_gate(Gpu& gpu) {
    try {
      if (!gpu.setup.units) gpu.gate.emplace(gpu.setup.gate);
    } catch (const std::runtime_error& error) {
      ungated.say(error.what());
    }
  }

  // Whether its ring has moved, or is not empty, or cannot be read. The kernel does the reading,
  // because the queue may have been freed by now.
  static bool has_work(const QueueEntry& entry, Queue& queue) {
    uint64_t at[2];
    const iovec to{at, sizeof at};
    const iovec from[] = {{reinterpret_cast<void*>(entry.write_pointer), sizeof at[0]},
                          {reinterpret_cast<void*>(entry.read_pointer), sizeof at[1]}};
    if (process_vm_readv(getpid(), &to, 1, from, 2, 0) != sizeof at) return true;
    return std::exchange(queue.written, at[0]) != at[0] || at[0] != at[1];
  }

  // The driver stops at a queue that fails, and calls the rest invalid. So those are tried again at
  // once. The failed ones, and ones that are truly invalid, wait for a tick.
  void move(Gpu& gpu, Op op, double now) {
    const bool way = op == Op::kSuspend;
    while (true) {
      std::vector<uint32_t> ids;
      for (const auto& [id, queue] : gpu.queues) {
        if (queue.last != op && now >= queue.retry_at[way]) ids.push_back(id);
      }
      if (ids.empty()) return;
      kfd_.move(op, ids);
      const bool has_failed = std::ranges::any_of(ids, [](uint32_t id) { return id & kIdError; });
      if (has_failed) unmoved.say("it will be tried again; dmesg may have the cause");
      for (const uint32_t id : ids) {
        Queue& queue = gpu.queues.at(id & ~(kIdError | kIdInvalid));
        queue.last = id & (kIdError | kIdInvalid) ? std::nullopt : std::optional(op);
        if (!queue.last && (id & kIdError || !has_failed)) queue.retry_at[way] = now + kTick;
      }
    }
  }

  Kfd& kfd_;
  std::map<uint32_t, Gpu> gpus_;
  double next_look_ = 0;
};

}  // namespace crosslane::amd
