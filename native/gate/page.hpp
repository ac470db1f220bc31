// The gate's protocol, on one page of memory that processes share. The time is passed in.
//
// Offline work waits until `word` is zero. Each holder owns one of its bits, on a lease, and anyone
// may clear a bit whose lease has run out. No step takes a lock, so a process can die between any
// two. A race can at worst lower the gate early, or miscount a little. Zeros are a valid page.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

namespace crosslane {

struct Ticket {
  int bit = -1;  // none, if every one was taken: the gate was then up anyway
  double raised = 0;
};

struct GatePage {
  static constexpr int kVersion = 1;  // it is in the file's name
  static constexpr int kBytes = 4096, kBits = 32;
  // In seconds.
  static constexpr double kLease = 0.1;
  static constexpr double kShortestTurn = 0.002;  // less would be spent on waking
  static constexpr double kLongestTurn = 1;
  static constexpr double kLongestWant = 5;

  std::atomic<uint32_t> word;                      // first, where a GPU reads it
  alignas(128) std::atomic<double> leases[kBits];  // when each began, or zero
  std::atomic<double> wanted_until;                // some offline work is there to be suspended
  std::atomic<double> counted_until;               // so that holds which overlap are counted once
  std::atomic<double> paid_at;                     // offline work will then have had its floor
  std::atomic<double> turn_until;                  // nobody raises the gate before

  void want(double until) { lift(wanted_until, until, until + kLongestWant); }
  bool is_wanted(double now) const { return is_ahead(wanted_until, now, kLongestWant); }

  // When offline work's turn would end: the one that it is having, or one that it is owed.
  double end_of_turn(double now) const {
    if (const double until = turn_until; is_ahead(until, now, 2 * kLongestTurn)) return until;
    const double paid = paid_at;
    return paid - now > kShortestTurn && is_ahead(paid, now, 2 * kLongestTurn) ? paid : now;
  }

  // When the gate may be raised. A turn that is owed begins.
  double next_chance(double now) {
    const double until = end_of_turn(now);
    if (until > now) turn_until = until;
    return until;
  }

  Ticket raise(double now) {
    for (int bit = 0; bit < kBits; ++bit) {
      double free = 0;
      if (leases[bit].compare_exchange_strong(free, now)) {
        word |= 1u << bit;
        return {bit, now};
      }
    }
    return {-1, now};
  }

  // Offline work is to have `floor` of the time, which is below 1. Returns the seconds that this
  // hold has added to the time that the gate was up.
  double lower(Ticket ticket, double now, double floor) {
    if (ticket.bit >= 0) release(ticket.bit, ticket.raised);
    double since = ticket.raised;  // or since an older hold, which can count only from now on
    for (const double lease : leases) {
      if (lease != 0 && now - kLease < lease && lease < since) since = lease;
    }
    const double counted = counted_until.exchange(now);
    const double from = counted <= now ? std::max(since, counted) : since;
    const double paid = paid_at, owed_from = is_ahead(paid, from, 1e3) ? paid : from;
    paid_at = std::min(owed_from + (now - from) / (1 - floor), now + kLongestTurn);
    return now - from;
  }

  // Lower the gate for holders that have died, or stalled.
  void expire(double now) {
    for (int bit = 0; bit < kBits; ++bit) {
      const bool is_up = word >> bit & 1;
      const double lease = leases[bit];
      if (is_up && lease == 0) word &= ~(1u << bit);  // raised after its lease was taken away
      if (lease != 0 && !is_ahead(lease + kLease, now, 2 * kLease)) release(bit, lease);
    }
  }

 private:
  // A time that is too far ahead is from another clock, as in a container, and is not trusted.
  static bool is_ahead(double time, double now, double most) {
    return now < time && time <= now + most;
  }

  static void lift(std::atomic<double>& time, double to, double most) {
    if (const double was = time; !(to <= was && was <= most)) time = to;
  }

  void release(int bit, double lease) {
    if (std::bit_cast<uint64_t>(leases[bit].load()) != std::bit_cast<uint64_t>(lease)) return;
    word &= ~(1u << bit);
    leases[bit].compare_exchange_strong(lease, 0);
  }
};

static_assert(sizeof(GatePage) <= GatePage::kBytes && std::atomic<double>::is_always_lock_free);

}  // namespace crosslane
