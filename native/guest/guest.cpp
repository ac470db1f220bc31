// The library that makes a process a guest. The driver loads it through CUDA_INJECTION64_PATH, or
// preemption/guest.py does. CUPTI then calls it around each launch.
//
// Nothing here has a destructor, because other threads may still launch while the process exits.
#include <pthread.h>

#include <cstdlib>
#include <memory>

#include "cupti.hpp"
#include "gatekeeper.hpp"

namespace crosslane::guest {
namespace {

constexpr uint32_t kCallbackIds = 2048;  // CUDA 13 has about 800

constinit Gatekeeper gatekeeper;
constinit Warning ungated{"this program's GPU work may not yield to online queries"};
constinit std::array<std::atomic<Launcher>, kCallbackIds> launchers{};
constinit std::atomic<const Driver*> driver = nullptr;
constinit std::atomic<Subscription*> subscription = nullptr;
// A count, not a lock: the driver starts us while it holds locks that CUPTI may want.
constinit std::atomic<int> starts = 0;

void on_launch(void*, int domain, uint32_t id, const Call* call) {
  static thread_local struct {
    bool is_inside;
    ReplayTimer* timer;
  } thread;
  if (domain != kDriverDomain || id >= kCallbackIds || thread.is_inside) return;
  const Launcher launcher = launchers[id];
  if (launcher.form == Launcher::kNone) return;
  thread.is_inside = true;
  try {
    if (call->site == kEnter) {
      ReplayTimer* timer = gatekeeper.before(*driver, *call, launcher.read(call->arguments));
      if (timer) thread.timer = timer;
    } else if (launcher.form == Launcher::kGraph && thread.timer) {
      std::exchange(thread.timer, nullptr)->end(*driver);
    }
  } catch (const std::exception& error) {
    ungated.say(error.what());
  }
  thread.is_inside = false;
}

void subscribe(const char* cupti_paths) {
  if (!driver) {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library) throw std::runtime_error(dlerror());
    driver = new Driver{library};
    pthread_atfork(nullptr, nullptr, [] { gatekeeper.forget_devices(); });
  }
  auto made = std::make_unique<Subscription>(cupti_paths ? cupti_paths : "", on_launch);
  made->enable(kCallbackIds, [](uint32_t id, std::string_view name) {
    return (launchers[id] = Launcher::named(name)).form != Launcher::kNone;
  });
  subscription = made.release();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns null, or why launches cannot be gated. Either way it is undone by one stop.
const char* crosslane_guest_start(const char* cupti_paths) {
  static thread_local char problem[1024];
  try {
    if (starts++ == 0) subscribe(cupti_paths);
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(problem, sizeof problem, "%s", error.what());
    return problem;
  }
}

void crosslane_guest_stop() {
  if (--starts == 0) delete subscription.exchange(nullptr);
}

void crosslane_guest_exempt(Handle stream) { gatekeeper.exempt(stream ? stream : kLegacyStream); }

// cuInit calls this. Anything but 1 would be the program's failure.
int InitializeInjection() {
  const char* problem = crosslane_guest_start(std::getenv("CROSSLANE_CUPTI_PATHS"));
  if (problem) ungated.say(problem);
  return 1;
}
}
#pragma GCC visibility pop

}  // namespace crosslane::guest
