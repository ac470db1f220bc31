// The real Kfd and Follower, with no thread and no clock: a test takes each step.
#include "amd/follower.hpp"

using namespace crosslane::amd;

static std::unique_ptr<Kfd> kfd;
static std::unique_ptr<Follower> follower;

extern "C" void attach(const char* text) {
  const Setup setup(text);
  kfd = Kfd::attach(setup.device);
  follower = std::make_unique<Follower>(*kfd, setup);
}

// With `listens` off, news is left for the next step, as when it comes in the middle of this one.
extern "C" double step(double now, bool listens) {
  try {
    return follower->step(now, listens && kfd->wait_for_news(0));
  } catch (const std::exception&) {
    return -1;
  }
}

extern "C" void detach() {
  follower.reset();
  kfd.reset();
}
