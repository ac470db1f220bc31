// A stand-in for CUPTI. Its callback ids are not the real ones, so they must be found by name.
#include <stdint.h>
#include <string.h>

typedef void (*Callback)(void*, int, uint32_t, const void*);

static const char* names[] = {0,
                              "cuGraphLaunch_ptsz",
                              "cuLaunchKernel",
                              "cuLaunchHostFunc",
                              0,
                              "cuLaunchKernelEx",
                              "cuLaunchKernel_ptsz",
                              "cuLaunchCooperativeKernel",
                              "cuLaunchKernelEx_ptsz",
                              "cuGraphLaunch",
                              "cuLaunchCooperativeKernel_ptsz"};
enum { kIds = sizeof names / sizeof *names };

extern void (*fake_tool)(const char*, const void*);  // the driver's

static char enabled[kIds];
static Callback callback;

static void dispatch(const char* name, const void* call) {
  for (uint32_t id = 0; id < kIds; ++id) {
    if (enabled[id] && !strcmp(names[id], name)) callback(0, 1, id, call);
  }
}

int cuptiSubscribe(void** subscriber, Callback given, void* data) {
#ifdef MISMATCHED
  return 15;
#endif
  if (fake_tool) return 39;
  *subscriber = &callback;
  callback = given;
  fake_tool = dispatch;
  return 0;
}

int cuptiUnsubscribe(void* subscriber) {
  if (subscriber != &callback) return 1;
  memset(enabled, 0, sizeof enabled);
  fake_tool = 0;
  return 0;
}

int cuptiGetCallbackName(int domain, uint32_t id, const char** name) {
  *name = domain == 1 && id < kIds ? names[id] : 0;
  return !*name;
}

int cuptiEnableCallback(uint32_t enable, void* subscriber, int domain, uint32_t id) {
  if (subscriber != &callback || domain != 1 || id >= kIds) return 1;
  enabled[id] = enable;
  return 0;
}
