// How a team goes through a forward pass: in rounds, with a wait for the others after each.
#pragma once

#include <vector>

#include "forward.hpp"
#include "team.hpp"

namespace crosslane {

class Rounds {
 public:
  // A round for each step. It suits any batch.
  Rounds(const Forward& forward, int seats);

  // For a few rows, and weights that the seats' caches can hold.
  static Rounds for_queries(const Forward& forward, int seats);

  // All that a seat reads for a query, in order.
  std::vector<Bytes> weights(int seat) const;

  // One member's way through every round.
  void run(const Group& group, Team& team, int member, const Seat& seat) const;

 private:
  struct Round {
    int step;
    // Unless this is zero, the step makes queries, keys and values, and their Attention is in the
    // same round. Both are cut into so many runs of heads.
    int head_runs = 0;
    int turn = 0;  // seat s takes part s + turn
  };

  struct Weights {
    Bytes each[3] = {};
    int count = 0;
  };

  // Calls `use(entry, task)` on what a member has to do.
  void for_each_task(const Round& round, const Group& group, int member, const Seat& seat,
                     auto use) const;
  Weights weights_of(const Round& round, const Group& group, int member) const;
  // The first that a member will read from round `first` on.
  Bytes next_weights(size_t first, const Group& group, int member) const;
  int count_head_runs(size_t step) const;
  void spread_over_sets();

  const Forward& forward_;
  const int seats_;
  std::vector<Round> rounds_;
};

}  // namespace crosslane
