// The offline lane: an online lane's forward pass, with an arena and threads of its own.
//
// It runs groups, so that no thread waits for one that has lost its core. Only a paged Program's
// step goes to a team, since each group would read all the weights for a token or two. Threads stop
// wherever they are when the gate goes up, and carry on from there.
#pragma once

#include <memory>
#include <vector>

#include "../gate/gate.hpp"
#include "forward.hpp"
#include "offline_pool.hpp"

namespace crosslane {

class OfflineLane {
 public:
  OfflineLane(std::shared_ptr<const Forward> forward, std::shared_ptr<OfflinePool> pool,
              std::shared_ptr<Gate> gate);

  const Forward& forward() const { return *forward_; }

  // The caller sleeps meanwhile. A second caller's batch starts on the threads that the first no
  // longer needs. For a paged Program there must be no second caller.
  Worked run(const Batch& batch, float* out);

 private:
  Worked run_as_team(const Batch& batch, float* out);

  const std::shared_ptr<const Forward> forward_;
  const std::shared_ptr<OfflinePool> pool_;
  const std::shared_ptr<Gate> gate_;
  const std::vector<Stop> stops_;
  Memory working_;
  std::vector<Seat> seats_;
};

}  // namespace crosslane
