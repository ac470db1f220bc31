// The kernel: one pass or, in resident mode, a pass for each order that comes through the ring.
#pragma once

#include "attention.cuh"
#include "linear.cuh"
#include "rows.cuh"

// In pinned memory. `native/cuda/residence.hpp` is the host's side, and has the protocol.
struct Ring {
  static constexpr int kOrders = 4;

  u64 orders[kOrders];  // each is its number << 32 | its port << 16 | its rows
  u32 must_leave, idle_nanoseconds, stay_nanoseconds, launches_before;
  alignas(128) u32 done;  // the number of the last order
  u32 has_left;
};

DEVICE void run_phase(Pass& pass, const Phase& phase);  // written for each model

DEVICE void run_pass(const Arguments& arguments, Cursor& cursor, int port, int rows) {
  Pass pass = {arguments, cursor, port ? arguments.sources[1] : arguments.sources[0], rows,
               Share(rows)};
  for (int index = 0; index < arguments.phase_count; ++index) {
    Phase phase = arguments.phases[index];
    if (!phase.out) phase.out = port ? arguments.sinks[1] : arguments.sinks[0];
    run_phase(pass, phase);
    meet_warp();
    if (phase.ends_stage) pass.grid.arrive();
  }
  if (kResident) pass.grid.arrive();
}

DEVICE void keep_pass(const Arguments& arguments, Keeper& keeper) {
  for (int stage = 1; stage < arguments.stage_count; ++stage) {
    keeper.await_workers();
    keeper.await_grid();
    keeper.release_workers();
  }
}

// One thread of the grid has this, and talks with the host.
class Porter {
 public:
  DEVICE explicit Porter(const Arguments& arguments)
      : arguments_(arguments), ring_(*arguments.ring) {}

  DEVICE void begin() {
    wanted_at_first_ = fresh(arguments_.wanted_until), done_ = fresh(&ring_.done);
    launches_before_ = fresh(&ring_.launches_before);
    idle_ = fresh(&ring_.idle_nanoseconds);
    deadline_ = nanoseconds() + fresh(&ring_.stay_nanoseconds);
  }

  // Zero, to leave. An order that is there at the launch is always taken.
  DEVICE u64 next_order() {
    constexpr int kLooks = 32;  // at the ring, for each at the other words: all cross the bus
    const u64 began = nanoseconds();
    if (has_served_ && began > deadline_) return 0;
    for (u32 look = 0;; ++look) {
      const u64 order = acquire_from_host(ring_.orders + (done_ + 1) % Ring::kOrders);
      if (order >> 32 == done_ + 1) return order;
      if (look % kLooks) continue;
      const bool is_in_the_way = (fresh(arguments_.wanted_until) != wanted_at_first_) |
                                 (fresh(arguments_.online_launches) != launches_before_);
      if (is_in_the_way | fresh(&ring_.must_leave)) return 0;
      if (const u64 time = nanoseconds(); time > deadline_ || time - began > idle_) return 0;
    }
  }

  DEVICE void report_done() {
    has_served_ = true;
    *static_cast<volatile u32*>(&ring_.done) = ++done_;
  }

  DEVICE void report_leaving() {
    fence_with_host();
    *static_cast<volatile u32*>(&ring_.has_left) = 1;
  }

 private:
  const Arguments& arguments_;
  Ring& ring_;
  u64 wanted_at_first_ = 0, deadline_ = 0;
  u32 done_ = 0, idle_ = 0, launches_before_ = 0;
  bool has_served_ = false;
};

// The whole block meets twice for each order: when it is there, and when all have read it.
DEVICE u64 read_order() {
  meet_warp();
  meet_block();
  const u64 order = shared().order;
  meet_block();
  return order;
}

DEVICE void keep_residence(const Arguments& arguments, Keeper& keeper) {
  Porter porter(arguments);
  u64& posted = *reinterpret_cast<u64*>(arguments.barrier + 64);
  const bool is_porter = block() == 0 && lane() == 0;
  if (is_porter) porter.begin();
  for (;;) {
    if (is_porter) posted = porter.next_order();
    keeper.await_grid();
    if (lane() == 0) shared().order = posted;
    if (!read_order()) break;
    keep_pass(arguments, keeper);
    keeper.await_workers();
    if (lane() == 0) fence_with_host();
    keeper.await_grid();
    if (is_porter) porter.report_done();
  }
  if (is_porter) porter.report_leaving();
}

// Calls `work` with the port and the rows of each pass.
template <class Work>
DEVICE void for_each_pass(const Arguments& arguments, Work work) {
  if (!kResident) return work(0, arguments.rows);
  while (const u64 order = read_order()) work(u32(order) >> 16, u16(order));
}

KERNEL(kThreads) void persistent(const Arguments arguments) {
  if (thread() < kSlots) {
    shared().filled[thread()].prepare(kStrip);
    shared().emptied[thread()].prepare(kWarps);
  }
  meet_block();
  Cursor cursor;
  if (warp() < kWarps) {
    grow_to<224>();
    for_each_pass(arguments, [&](int port, int rows) { run_pass(arguments, cursor, port, rows); });
  } else {
    shrink_to<56>();
    if (warp() == kKeepingWarp) {
      Keeper keeper(arguments.barrier);
      kResident ? keep_residence(arguments, keeper) : keep_pass(arguments, keeper);
      keeper.note_for_next_launch();
    } else {
      for_each_pass(arguments, [&](int, int rows) { fetch_weights(arguments, Share(rows), cursor); });
    }
  }
}
