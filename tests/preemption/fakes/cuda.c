// A stand-in for NVIDIA's driver. It logs what is put on each stream, and runs it at once: a wait
// blocks its caller. Tests set the variables whose names start with fake_.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uintptr_t Handle;

void (*fake_tool)(const char*, const void*);
char fake_log[1 << 16], fake_failing[64], fake_uuid[16];
int fake_initialised, fake_context = 1, fake_capturing, fake_busy, fake_microseconds, fake_reenter;

static __thread int capture_mode;
static struct {
  void* page;
  int context;
} registered[64];
static int registrations, events, clock_microseconds, recorded[64];

static void note(const char* what, Handle stream) {
  const size_t at = strlen(fake_log);
  snprintf(fake_log + at, sizeof fake_log - at, "%s %lu\n", what, stream);
}

// What a capture in the global mode forbids to every thread.
static void unsafe_in_capture(void) {
  if (fake_capturing && capture_mode != 2) note("invalidated", fake_capturing);
}

#define MAY_FAIL \
  if (!strcmp(fake_failing, __func__)) return 801

int fake_capture_mode(void) { return capture_mode; }

int fake_launch(const char* name, Handle stream, Handle graph) {
  Handle kernel[8] = {[5] = stream}, config[7] = {[4] = stream}, replay[2] = {graph, stream};
  Handle configured[4] = {(Handle)config};
  const int is_graph = strstr(name, "Graph") != 0;
  Handle call[9] = {0, (Handle)name, 0, 0, 0, fake_context ? 0xc0 : 0, fake_context};
  call[2] = (Handle)(is_graph ? replay : strstr(name, "KernelEx") ? configured : kernel);
  if (fake_tool) fake_tool(name, call);
  note("launch", stream);
  clock_microseconds += fake_microseconds;
  call[0] = 1;
  if (fake_tool) fake_tool(name, call);
  return 0;
}

int cuInit(unsigned flags) {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  if (fake_initialised++ || !path) return 0;
  void* library = dlopen(path, RTLD_NOW);
  const int status = ((int (*)(void))dlsym(library, "InitializeInjection"))();
  dlclose(library);
  return status != 1;
}

int cuCtxGetDevice(int* device) { return *device = 0; }

int cuDeviceGetUuid_v2(char* uuid, int device) {
  memcpy(uuid, fake_uuid, 16);
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int was = capture_mode;
  capture_mode = *mode;
  *mode = was;
  return 0;
}

int cuStreamIsCapturing(Handle stream, int* status) {
  *status = stream == fake_capturing;
  return stream <= 1 && fake_capturing ? 906 : 0;
}

int cuMemHostRegister_v2(void* page, size_t bytes, unsigned flags) {
  MAY_FAIL;
  unsafe_in_capture();
  for (int i = 0; i < registrations; ++i) {
    if (registered[i].page == page) return 712;
  }
  registered[registrations].page = page;
  registered[registrations++].context = fake_context;
  return flags != 3;
}

// A device address is the host's plus one, so that using the wrong one shows.
int cuMemHostGetDevicePointer_v2(Handle* address, void* page, unsigned flags) {
  *address = (Handle)page + 1;
  return 0;
}

int cuStreamWaitValue32_v2(Handle stream, Handle address, uint32_t value, unsigned flags) {
  MAY_FAIL;
  if (fake_reenter) fake_launch("cuLaunchKernel", fake_reenter, 0);
  for (int i = 0; i < registrations; ++i) {
    volatile uint32_t* word = registered[i].page;
    if ((Handle)word + 1 != address || registered[i].context != fake_context) continue;
    note("wait", stream);
    while (*word != value) usleep(1000);
    return flags != 1;
  }
  return 1;
}

int cuEventCreate(Handle* event, unsigned flags) {
  unsafe_in_capture();
  *event = ++events;
  return 0;
}

int cuEventRecord(Handle event, Handle stream) {
  unsafe_in_capture();
  note("record", stream);
  recorded[event] = clock_microseconds;
  return 0;
}

int cuEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  unsafe_in_capture();
  *milliseconds = (recorded[end] - recorded[start]) / 1e3f;
  return fake_busy ? 600 : 0;
}
