// The offline lane: an online lane's forward pass, with an arena and threads of its own.
//
// It always runs groups, so no thread waits for one that has lost its core. They stop wherever they
// are when the gate goes up, and carry on from there.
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
  // longer needs.
  Worked run(const Batch& batch, float* out);

 private:
  const std::shared_ptr<const Forward> forward_;
  const std::shared_ptr<OfflinePool> pool_;
  const std::shared_ptr<Gate> gate_;
  const std::vector<Stop> stops_;
  Memory working_;
  std::vector<Seat> seats_;
};

}  // namespace crosslane
