// The library that makes a process a guest on AMD GPUs. `crosslane offline` has it preloaded, or
// preemption/amd/guest.py loads it.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdarg>
#include <cstdlib>
#include <mutex>

#include "watcher.hpp"

namespace crosslane::amd {
namespace {

constexpr char kVariable[] = "CROSSLANE_AMD_GPUS";

struct State {
  std::mutex lock;
  std::unique_ptr<Watcher> watcher;
  bool is_exiting = false;
  std::atomic<bool> is_for_life = false;  // as a preloaded one is
};

// Never destroyed. A forked child has neither the thread nor the queues, and starts afresh.
State& state() {
  static State* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new State; });
    std::atexit([] {
      const std::lock_guard held(current->lock);
      current->is_exiting = true;
      current->watcher.reset();
    });
    return new State;
  }();
  return *current;
}

void watch(const char* setup, bool for_life) {
  State& it = state();
  if (it.is_for_life) return;  // before the lock, since the watcher's own calls come here too
  const std::lock_guard held(it.lock);
  if (it.is_exiting || it.is_for_life) return;
  it.is_for_life = for_life;
  try {
    it.watcher.reset();
    if (setup) it.watcher = std::make_unique<Watcher>(Setup(setup));
  } catch (const std::exception& error) {
    ungated.say(error.what());
  }
}

double seconds_to_move(Kfd& kfd, Op op, std::vector<uint32_t> ids) {
  const double start = now();
  kfd.move(op, ids);
  const double seconds = now() - start;
  for (const uint32_t id : ids) {
    if (id & (kIdError | kIdInvalid)) throw std::runtime_error("KFD refused to move a queue");
  }
  return seconds;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Replaces the watcher, unless `crosslane offline` has chosen one. With null there is none.
void crosslane_amd_watch(const char* setup) {
  const char* given = std::getenv(kVariable);
  watch(given ? given : setup, given);
}

// Suspends and resumes all queues `rounds` times, `pause` seconds apart, and stores the two calls'
// seconds for each. Returns null, or why it could not.
const char* crosslane_amd_measure(const char* device, int rounds, double pause, double* seconds,
                                  int* queues) {
  static thread_local std::string problem;
  try {
    const auto kfd = Kfd::attach(device);
    if (!kfd) throw std::runtime_error(std::string("this process has not opened ") + device);
    for (int round = 0; round < rounds; ++round) {
      std::vector<uint32_t> ids;
      for (const QueueEntry& entry : kfd->queues()) ids.push_back(entry.id);
      if (!(*queues = ids.size())) throw std::runtime_error("this process has no GPU queues");
      for (const Op op : {Op::kSuspend, Op::kResume}) {
        std::this_thread::sleep_for(std::chrono::duration<double>(pause));
        *seconds++ = seconds_to_move(*kfd, op, ids);
      }
    }
    return nullptr;
  } catch (const std::exception& error) {
    return (problem = error.what()).c_str();
  }
}

// When preloaded, this sees the runtime's first call to KFD. So a process that never uses a GPU,
// such as a shell, gets no thread. Every call is passed on as it is.
int ioctl(int file, unsigned long request, ...) noexcept {
  static constinit std::atomic<decltype(&ioctl)> next = nullptr;
  if (!next) next = reinterpret_cast<decltype(&ioctl)>(dlsym(RTLD_NEXT, "ioctl"));
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (uint32_t(request) == kGetVersion) {
    if (const char* setup = std::getenv(kVariable)) watch(setup, true);
  }
  return next.load()(file, request, argument);
}
}
#pragma GCC visibility pop

}  // namespace crosslane::amd
