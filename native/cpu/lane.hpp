// The online lane: a forward pass with an arena, and the two ways to run a batch through it.
//
// A small batch is run by a team, which splits every step, for latency. A large one is cut into
// groups of whole sequences that each go through all the steps on one thread, with no waiting, and
// with their activations in that thread's cache. A step of a paged Program always goes to a team.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../gate/gate.hpp"
#include "rounds.hpp"
#include "thread_pool.hpp"

namespace crosslane {

class Lane {
 public:
  Lane(std::shared_ptr<const Forward> forward, std::shared_ptr<ThreadPool> pool,
       std::shared_ptr<Gate> gate);

  const Forward& forward() const { return *forward_; }

  // Callers take turns, and each holds the gate for its own.
  Worked run(const Batch& batch, float* out);

  // Keep a query's team ready for so long, if its caches can hold the weights.
  void stand_by(double seconds) {
    if (drill_) pool_->stand_by(seconds, drill_);
  }

 private:
  int count_query_seats() const;
  int count_item_seats() const;
  std::optional<Rounds> plan_cached_rounds() const;
  std::shared_ptr<const Drill> make_drill() const;
  void run_as_team(const Batch& batch, float* out);
  void run_in_groups(const Batch& batch, float* out);

  const std::shared_ptr<const Forward> forward_;
  const std::shared_ptr<ThreadPool> pool_;
  const std::shared_ptr<Gate> gate_;
  Memory working_;
  const std::vector<Seat> seats_;
  const int query_seats_;
  const std::optional<Rounds> cached_rounds_;  // if a query's team can keep the weights
  const std::shared_ptr<const Drill> drill_;
};

}  // namespace crosslane
