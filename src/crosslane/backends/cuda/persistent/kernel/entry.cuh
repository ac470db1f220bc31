// The kernel: one pass or, in resident mode, a pass for each order that comes through the ring.
#pragma once

#include "attention.cuh"
#include "linear.cuh"
#include "rows.cuh"

// In pinned memory. `native/cuda/residence.hpp` is the host's side, and has the protocol.
struct Ring {
  static constexpr int kOrders = 4;

  u64 orders[kOrders];  // each is its number << 32 | its port << 16 | its rows
  u32 must_leave, idle_nanoseconds, stay_nanoseconds;
  alignas(128) u32 done;  // the number of the last order
  u32 has_left;
};

DEVICE void run_phase(Pass& pass, const Phase& phase);  // written for each model

DEVICE void run_pass(const Arguments& arguments, Grid& grid, Cursor& cursor, int port, int rows) {
  const Share share(rows);
  if (thread() >= kWorkers) return fetch_weights(arguments, share, cursor);
  Pass pass = {arguments, grid, cursor, port ? arguments.sources[1] : arguments.sources[0], rows,
               share};
  for (int index = 0; index < arguments.phase_count; ++index) {
    Phase phase = arguments.phases[index];
    if (!phase.out) phase.out = port ? arguments.sinks[1] : arguments.sinks[0];
    run_phase(pass, phase);
    if (phase.ends_stage) grid.arrive();
  }
}

// One thread of the grid has this, and talks with the host.
class Porter {
 public:
  DEVICE explicit Porter(const Arguments& arguments)
      : ring_(*arguments.ring), wanted_until_(arguments.wanted_until) {}

  DEVICE void begin() {
    wanted_at_first_ = fresh(wanted_until_), done_ = fresh(&ring_.done);
    idle_ = fresh(&ring_.idle_nanoseconds);
    deadline_ = nanoseconds() + fresh(&ring_.stay_nanoseconds);
  }

  // Zero, to leave. An order that is there at the launch is always taken.
  DEVICE u64 next_order() {
    for (const u64 began = nanoseconds();;) {
      const u64 time = nanoseconds(), order = fresh(ring_.orders + (done_ + 1) % Ring::kOrders);
      const bool is_asked_to = fresh(&ring_.must_leave) | (fresh(wanted_until_) != wanted_at_first_);
      const bool must_leave = is_asked_to || time > deadline_;
      if (order >> 32 == done_ + 1 && !(must_leave && has_served_)) {
        fence_with_host();
        return order;
      }
      if (must_leave || time - began > idle_) return 0;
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
  Ring& ring_;
  const u64* const wanted_until_;
  u64 wanted_at_first_ = 0, deadline_ = 0;
  u32 done_ = 0, idle_ = 0;
  bool has_served_ = false;
};

// Hands the porter's order to every thread of the grid.
DEVICE u64 share_order(const Arguments& arguments, Grid& grid) {
  if (thread() < kWorkers) {
    grid.arrive();
    grid.wait();
    if (thread() == 0) shared().order = *reinterpret_cast<u64*>(arguments.barrier + 64);
  }
  meet_block();
  const u64 order = shared().order;
  meet_block();
  return order;
}

DEVICE void reside(const Arguments& arguments, Grid& grid, Cursor& cursor) {
  Porter porter(arguments);
  const bool is_porter = block() == 0 && thread() == 0;
  if (is_porter) porter.begin();
  for (;;) {
    if (is_porter) *reinterpret_cast<u64*>(arguments.barrier + 64) = porter.next_order();
    const u64 order = share_order(arguments, grid);
    if (!order) break;
    run_pass(arguments, grid, cursor, u32(order) >> 16, u16(order));
    if (thread() >= kWorkers) continue;
    grid.arrive<true>();
    grid.wait();
    if (is_porter) porter.report_done();
  }
  if (is_porter) porter.report_leaving();
}

KERNEL(kThreads) void persistent(const Arguments arguments) {
  if (thread() < kSlots) {
    shared().filled[thread()].prepare(kStrip);
    shared().emptied[thread()].prepare(kWarps);
  }
  Grid grid(arguments.barrier);
  Cursor cursor;
  meet_block();
  if constexpr (kResident) {
    reside(arguments, grid, cursor);
  } else {
    run_pass(arguments, grid, cursor, 0, arguments.rows);
  }
  grid.note_for_next_launch();
}
