// A pool of threads for the time that nothing else wants. They are in the scheduler's idle class,
// so any other thread that wakes takes a core from them at once. They never spin.
#pragma once

#include <functional>
#include <vector>

#include "../gate/gate.hpp"
#include "threads.hpp"

namespace crosslane {

class OfflinePool {
 public:
  using Work = std::function<void(int item, int seat)>;

  // The threads are not pinned, but stay within `cpus`. They start on first use.
  OfflinePool(int size, std::vector<int> cpus);
  ~OfflinePool();

  int size() const { return size_; }

  // Sleep until the threads have done `items` items, which must be at least one. They are taken in
  // order, after those of earlier callers. A brief job may cut in instead: a decoder would
  // otherwise make one token for each batch of an encoder's.
  void run(int items, const Work& work, bool cuts_in = false);

  // For `work` to call. If there is a thread for each CPU, it sleeps pinned to its own. Otherwise
  // they would wake while a query's threads still spin, and pile up on the few other CPUs. A
  // thread that stayed pinned could be starved there by one busy program, and hold up its batch.
  static void pass(Gate& gate);

 private:
  struct Crew;

  const int size_;
  const std::vector<int> cpus_;
  PerProcess<Crew> crew_;
};

}  // namespace crosslane
