// A strict stand-in for libamdhip64, with two GPUs. It is compiled against HIP's own header.
//
// Work is done as late as the calls allow, so a missing wait shows as stale data. A graph is a
// function to call.
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#if HIP_VERSION_MAJOR < 7
#define SOURCE void*
#else
#define SOURCE const void*
#endif
#define REQUIRE(condition, error) \
  if (!(condition)) return error

enum { kUnits = 304, kMost = 256 };

struct Work {
  void (*graph)(void);
  void* to;
  const void* from;
  size_t bytes;
  hipStream_t awaited;  // until it has done so many
  int until;
};
struct ihipStream_t {
  int device, priority, flags, units, queued, done;
  struct Work work[kMost];
};
struct ihipEvent_t {
  int device, alive, at;
  hipStream_t stream;
};

// What the tests set, and read.
int fake_count = 2, fake_wave = 64, fake_events;
char fake_architecture[64] = "gfx942:sramecc+:xnack-";
const size_t fake_properties_bytes = sizeof(hipDeviceProp_t);

static __thread int current;
static struct ihipStream_t streams[kMost];
static struct ihipEvent_t events[kMost];
static int stream_count, event_count;
static pthread_mutex_t working = PTHREAD_MUTEX_INITIALIZER;

static int is_device(int device) { return 0 <= device && device < fake_count; }
static int is_here(hipStream_t stream) {
  return streams <= stream && stream < streams + stream_count && stream->device == current;
}
static int is_event(hipEvent_t event) {
  return events <= event && event < events + event_count && event->alive;
}
static int has_happened(hipEvent_t event) { return event->stream->done >= event->at; }

static hipError_t enqueue(hipStream_t stream, struct Work work) {
  REQUIRE(is_here(stream) && stream->queued < kMost, hipErrorInvalidHandle);
  stream->work[stream->queued] = work;
  ++stream->queued;
  return hipSuccess;
}

static void advance(hipStream_t stream, int until) {
  for (; stream->done < until; ++stream->done) {
    const struct Work* work = &stream->work[stream->done];
    if (work->awaited) advance(work->awaited, work->until);
    if (work->graph) work->graph();
    if (work->bytes) memcpy(work->to, work->from, work->bytes);
  }
}

static hipError_t finish(hipStream_t stream, int until) {
  pthread_mutex_lock(&working);
  advance(stream, until);
  pthread_mutex_unlock(&working);
  return hipSuccess;
}

hipError_t hipDrvGetErrorString(hipError_t error, const char** text) {
  *text = error == hipErrorInvalidHandle ? "invalid resource handle" : "invalid argument";
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  return (*count = fake_count) ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }

hipError_t hipSetDevice(int device) {
  REQUIRE(is_device(device), hipErrorInvalidDevice);
  return current = device, hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* gpu, int device) {  // a macro adds R0600
  REQUIRE(is_device(device), hipErrorInvalidDevice);
  memset(gpu, 0x55, sizeof *gpu);
  strcpy(gpu->name, "AMD Instinct MI300X");
  strcpy(gpu->gcnArchName, fake_architecture);
  gpu->totalGlobalMem = (size_t)192 << 30;
  gpu->warpSize = fake_wave, gpu->multiProcessorCount = kUnits;
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* text, int size, int device) {
  REQUIRE(is_device(device) && size > 12, hipErrorInvalidValue);
  snprintf(text, size, "%04x:%02x:%02x.0", 0xfffe, 0xc1 + device, 0x1f);
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
  REQUIRE(flags == hipStreamDefault || flags == hipStreamNonBlocking, hipErrorInvalidValue);
  *stream = &streams[stream_count++];
  **stream = (struct ihipStream_t){current, priority < 0 ? -1 : priority > 0, flags, kUnits};
  return hipSuccess;
}

hipError_t hipExtStreamCreateWithCUMask(hipStream_t* stream, uint32_t words, const uint32_t* mask) {
  REQUIRE(words && mask, hipErrorInvalidValue);
  int units = 0;
  for (int i = 0; i < kUnits && i < 32 * words; ++i) units += mask[i / 32] >> i % 32 & 1;
  REQUIRE(units, hipErrorInvalidValue);
  hipStreamCreateWithPriority(stream, hipStreamDefault, 0);
  return (*stream)->units = units, hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  REQUIRE(is_here(stream), hipErrorInvalidHandle);
  return finish(stream, stream->queued);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  REQUIRE(is_event(event) && event->stream && !flags, hipErrorInvalidValue);
  return enqueue(stream, (struct Work){.awaited = event->stream, .until = event->at});
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  REQUIRE(flags == hipEventDefault || flags == hipEventBlockingSync, hipErrorInvalidValue);
  *event = &events[event_count++];
  **event = (struct ihipEvent_t){current, 1};
  return ++fake_events, hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  REQUIRE(is_event(event), hipErrorInvalidHandle);
  return event->alive = 0, --fake_events, hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  REQUIRE(is_event(event) && is_here(stream) && event->device == current, hipErrorInvalidHandle);
  return event->stream = stream, event->at = stream->queued, hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  REQUIRE(is_event(event) && event->stream, hipErrorInvalidHandle);
  return finish(event->stream, event->at);
}

hipError_t hipEventQuery(hipEvent_t event) {  // the first answer is "not yet"
  REQUIRE(is_event(event) && event->stream, hipErrorInvalidHandle);
  return has_happened(event) ? hipSuccess : (hipEventSynchronize(event), hipErrorNotReady);
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t from, hipEvent_t to) {
  REQUIRE(is_event(from) && is_event(to) && from->stream && to->stream, hipErrorInvalidHandle);
  REQUIRE(has_happened(from) && has_happened(to), hipErrorNotReady);
  return *milliseconds = 2, hipSuccess;
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, SOURCE from, size_t bytes, hipStream_t stream) {
  return enqueue(stream, (struct Work){.to = to, .from = from, .bytes = bytes});
}

hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return enqueue(stream, (struct Work){.to = to, .from = from, .bytes = bytes});
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  REQUIRE(graph, hipErrorInvalidValue);
  return enqueue(stream, (struct Work){.graph = (void (*)(void))graph});
}

static __thread hipStream_t capturing;
int fake_graphs;

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  REQUIRE(is_here(stream) && !capturing, hipErrorInvalidHandle);
  REQUIRE(mode == hipStreamCaptureModeThreadLocal, hipErrorInvalidValue);
  return capturing = stream, hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  REQUIRE(stream == capturing, hipErrorIllegalState);
  return capturing = NULL, *graph = (hipGraph_t)&fake_graphs, ++fake_graphs, hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  REQUIRE(graph == (hipGraph_t)&fake_graphs && fake_graphs, hipErrorInvalidValue);
  return --fake_graphs, hipSuccess;
}
