// Releases the GIL for a scope.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace crosslane {

class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

  // An exiting interpreter ends a daemon thread that asks for the GIL by unwinding its stack, which
  // would abort the process here. The thread waits for the exit instead.
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace crosslane
