// A strict stand-in for AMD's driver, behind an ordinary file. It shares no declaration with the
// product: requests are decoded by their offsets. The fake_* functions are the ROCm runtime's side.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define U32(offset) (*(uint32_t*)((char*)args + (offset)))
#define U64(offset) (*(uint64_t*)((char*)args + (offset)))
#define NEW 0x40000000ull
#define RUNTIME (1ull << 47)
#define ERROR 0x40000000u
#define INVALID 0x80000000u
enum { QUEUES = 2048, SDMA = 1 };

struct queue {
  int gpu, type, suspended, failures, units, dying;  // no gpu: no queue
  uint64_t exceptions, written, read;
};

// Tests read and set these. A misuse is a call that a correct caller could have known to be wrong.
struct queue fake_queues[QUEUES];
int fake_minor = 17, fake_no_scheduler, fake_interrupts, fake_broken_runlist, fake_broken;
int fake_no_debug_vmid;  // as on a chip with one set of debug registers, which another process has
int fake_debugged, fake_misuses, fake_suspends, fake_resumes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stat device;
static int runtime, answers, event_file = -1;
static uint64_t subscribed, exceptions;

static int misuse(int error) { return ++fake_misuses, -error; }

static void raise_event(uint64_t* status, uint64_t event) {
  *status |= event;
  if (fake_debugged && subscribed & event && write(event_file, ".", 1) < 0) misuse(0);
}

static void set_suspended(struct queue* queue, int suspended) {
  queue->suspended = suspended;
  if (queue->dying && !suspended) *queue = (struct queue){0};
}

static void resume_all(void) {
  for (int id = 0; id < QUEUES; ++id) set_suspended(&fake_queues[id], 0);
}

static int move(int suspend, uint32_t* ids, uint32_t count, uint64_t clear) {
  if (!runtime || fake_no_debug_vmid) return -EPERM;
  if (fake_broken) return -EIO;
  if (count > 1024 || (suspend && !ids)) return misuse(EINVAL);
  ++*(suspend ? &fake_suspends : &fake_resumes);
  if (!ids) return resume_all(), 0;
  int moved = 0, stopped_gpu = 0;
  for (uint32_t i = 0; i < count; ++i) {
    if (ids[i] & (ERROR | INVALID)) misuse(0);
    struct queue* queue = ids[i] < QUEUES ? &fake_queues[ids[i]] : NULL;
    if (!queue || !queue->gpu || queue->gpu == stopped_gpu ||
        (suspend && !queue->suspended && queue->exceptions & NEW)) {
      ids[i] |= INVALID;
    } else if (queue->failures) {  // the driver gives up on the rest of that GPU's queues
      --queue->failures;
      ids[i] |= ERROR | INVALID;
      stopped_gpu = queue->gpu;
    } else {
      set_suspended(queue, suspend);
      queue->exceptions &= ~clear;
      if (fake_broken_runlist) ids[i] |= ERROR;  // though it is marked as moved
      moved += !fake_broken_runlist;
    }
  }
  return moved;
}

static int snapshot(void* args) {
  const uint32_t room = U32(24), stride = U32(28);
  if (!stride) return misuse(EINVAL);
  U32(24) = 0;
  U32(28) = stride < 64 ? stride : 64;
  for (uint32_t id = 0; id < QUEUES; ++id) {
    struct queue* queue = &fake_queues[id];
    if (!queue->gpu || U32(24)++ >= room) continue;
    const uint64_t entry[8] = {queue->exceptions,
                               0,
                               (uint64_t)&queue->written,
                               (uint64_t)&queue->read,
                               0,
                               id | (uint64_t)queue->gpu << 32,
                               4096 | (uint64_t)queue->type << 32};
    memcpy((char*)U64(16) + (U32(24) - 1) * stride, entry, U32(28));
    queue->exceptions &= ~U64(8);
  }
  return 0;
}

static int query(void* args) {
  uint64_t* status = &exceptions;
  for (int id = QUEUES; id--;) {  // queues' events come before the process's
    if (fake_queues[id].gpu && fake_queues[id].exceptions & subscribed) {
      status = &fake_queues[id].exceptions;
    }
  }
  if (!(*status & subscribed)) return -EAGAIN;
  const uint64_t clear = U64(8);
  U64(8) = *status;
  *status &= ~clear;
  return 0;
}

static int debug_trap(void* args) {
  if (U32(0) != (uint32_t)getpid()) return misuse(U32(0) == (uint32_t)getppid() ? EPERM : ESRCH);
  if (fake_no_scheduler) return -EINVAL;
  if (U32(4) != 0 && event_file < 0) return misuse(EINVAL);
  switch (U32(4)) {
    case 0:
      if (fake_debugged) return -EALREADY;
      if (!U64(16)) return misuse(EFAULT);
      if ((event_file = dup(U32(28))) < 0) return misuse(EBADF);
      memcpy((void*)U64(16), (uint32_t[4]){0, 0, runtime}, U32(24) < 16 ? U32(24) : 16);
      U32(24) = 16;
      subscribed = U64(8);
      fake_debugged = 1;
      return 0;
    case 1:
      resume_all();
      close(event_file);
      event_file = -1;
      exceptions = fake_debugged = 0;
      return 0;
    case 2:
      return answers += !!(U64(8) & RUNTIME), 0;
    case 6:
      return move(1, (uint32_t*)U64(16), U32(24), U64(8));
    case 7:
      return move(0, (uint32_t*)U64(8), U32(16), 0);
    case 11:
      return query(args);
    case 13:
      return snapshot(args);
  }
  return misuse(EINVAL);
}

static int set_cu_mask(void* args) {
  if (!U32(4) || U32(4) % 32) return misuse(EINVAL);
  if (U32(0) >= QUEUES || !fake_queues[U32(0)].gpu) return -EFAULT;
  struct queue* queue = &fake_queues[U32(0)];
  if (queue->type == SDMA) return misuse(EINVAL);
  queue->units = 0;
  for (uint32_t bit = 0; bit < U32(4) && bit < 1024; ++bit) {
    if (!(((uint32_t*)U64(8))[bit / 32] >> bit % 32 & 1)) continue;
    if (queue->units++ != (int)bit) misuse(0);  // a gap would leave the chiplets uneven
  }
  return 0;
}

static int serve(int file, uint32_t request, void* args) {
  if (lseek(file, 0, SEEK_CUR) != getpid()) return -EBADF;
  if (request == 0x80084B01) return U32(0) = 1, U32(4) = fake_minor, 0;
  if (fake_interrupts) return --fake_interrupts, -EINTR;
  if (request == 0x40104B1A) return set_cu_mask(args);
  if (request == 0xC0204B26 && fake_minor >= 13) return debug_trap(args);
  return misuse(ENOTTY);
}

int ioctl(int file, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void* args = va_arg(rest, void*);
  va_end(rest);
  // Libraries that are preloaded after this one see each call too. An ordinary file ignores ours.
  int result = ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(file, request, args);
  struct stat status;
  if (!device.st_ino || fstat(file, &status)) return result;
  if (status.st_ino != device.st_ino || status.st_dev != device.st_dev) return result;
  pthread_mutex_lock(&lock);
  result = serve(file, request, args);
  pthread_mutex_unlock(&lock);
  return result < 0 ? (errno = -result, -1) : result;
}

// A new KFD process, as after a fork.
void fake_reset(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  memset(fake_queues, 0, sizeof fake_queues);
  runtime = answers = exceptions = fake_debugged = fake_misuses = fake_suspends = fake_resumes = 0;
  fake_interrupts = fake_broken_runlist = fake_broken = 0;
  event_file = -1;
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, fake_reset); }

// A library's destructors run after the program's exit handlers.
__attribute__((destructor)) static void finish(void) {
  static const char message[] = "fake KFD: misused, or left in a debug session\n";
  if (fake_misuses || event_file >= 0) (void)!write(2, message, sizeof message - 1);
}

// The file's position says which process opened it.
int fake_open(const char* path) {
  const int file = open(path, O_RDWR | O_CLOEXEC);
  uint32_t version[2];
  if (file < 0 || lseek(file, getpid(), SEEK_SET) < 0 || fstat(file, &device)) return -1;
  return ioctl(file, 0x80084B01, version) ? -1 : file;
}

// Starts or ends the runtime. Returns whether it must now wait for fake_take_answer.
int fake_set_runtime(int on) {
  pthread_mutex_lock(&lock);
  if (!(runtime = on)) resume_all();
  const int waits = event_file >= 0;
  if (waits) raise_event(&exceptions, RUNTIME);
  pthread_mutex_unlock(&lock);
  return waits;
}

int fake_take_answer(void) {
  pthread_mutex_lock(&lock);
  const int is_answered = answers > 0;
  answers -= is_answered;
  pthread_mutex_unlock(&lock);
  return is_answered;
}

// It gets the lowest free id, so ids are used again.
int fake_create(int gpu, int type, int packets) {
  pthread_mutex_lock(&lock);
  int id = 0;
  while (fake_queues[id].gpu) ++id;
  fake_queues[id] = (struct queue){.gpu = gpu, .type = type, .written = packets};
  raise_event(&fake_queues[id].exceptions, NEW);
  pthread_mutex_unlock(&lock);
  return id;
}

// The driver marks a queue as new as it makes it, and again after letting go of the process's lock.
void fake_announce(int id) {
  pthread_mutex_lock(&lock);
  raise_event(&fake_queues[id].exceptions, NEW);
  pthread_mutex_unlock(&lock);
}

// Destroying a suspended queue waits until it is resumed.
void fake_destroy(int id) {
  pthread_mutex_lock(&lock);
  fake_queues[id].dying = 1;
  set_suspended(&fake_queues[id], fake_queues[id].suspended);
  pthread_mutex_unlock(&lock);
}
