#include "offline_pool.hpp"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <thread>

namespace crosslane {
namespace {

// The standard one spins and yields before it sleeps.
class Semaphore {
 public:
  Semaphore() { sem_init(&count_, 0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { sem_destroy(&count_); }

  void post(int times) {
    while (times-- > 0) sem_post(&count_);
  }
  void wait() {
    while (sem_wait(&count_)) continue;  // a signal
  }

 private:
  sem_t count_;
};

struct Job {
  const OfflinePool::Work& work;
  int items, taken = 0;
  std::atomic<int> unfinished = items;
  Semaphore finished{};
};

struct Queue {
  void serve(int seat) {
    for (ready.wait(); !closed; ready.wait()) {
      std::unique_lock lock(mutex);
      Job& job = **std::ranges::find_if(jobs, [](Job* job) { return job->taken < job->items; });
      const int item = job.taken++;
      lock.unlock();
      job.work(item, seat);
      if (--job.unfinished == 0) job.finished.post(1);
    }
  }

  std::mutex mutex;
  std::list<Job*> jobs;
  Semaphore ready;  // counts the items not yet taken
  std::atomic<bool> closed = false;
};

struct Whereabouts {
  CpuSet asleep, awake;
};
thread_local const Whereabouts* whereabouts = nullptr;

}  // namespace

// The threads are not joined. On a busy machine they may get no core for a second, and whoever
// drops the pool holds the GIL.
struct OfflinePool::Crew {
  ~Crew() {
    queue->closed = true;
    queue->ready.post(threads);
  }

  void start_thread(const std::vector<int>& cpus, bool has_own_cpu) {
    const Whereabouts where{CpuSet(has_own_cpu ? std::vector{cpus[threads]} : cpus), CpuSet(cpus)};
    std::thread thread([queue = queue, seat = threads, cpus, where] {
      whereabouts = &where;
      settle_thread(cpus);
      queue->serve(seat);
    });
    ++threads;
    const sched_param none{};
    pthread_setschedparam(thread.native_handle(), SCHED_IDLE, &none);  // a sandbox may refuse
    thread.detach();
  }

  const std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  int threads = 0;
};

OfflinePool::OfflinePool(int size, std::vector<int> cpus) : size_(size), cpus_(std::move(cpus)) {}

OfflinePool::~OfflinePool() = default;

void OfflinePool::pass(Gate& gate) {
  whereabouts->asleep.enter();
  gate.pass();
  whereabouts->awake.enter();
}

void OfflinePool::run(int items, const Work& work, bool cuts_in) {
  Crew& crew = crew_.get();
  Queue& queue = *crew.queue;
  Job job{work, items};

  std::unique_lock lock(queue.mutex);
  while (crew.threads < size_) crew.start_thread(cpus_, int(cpus_.size()) == size_);
  queue.jobs.insert(cuts_in ? queue.jobs.begin() : queue.jobs.end(), &job);
  lock.unlock();

  queue.ready.post(items);
  job.finished.wait();

  lock.lock();
  queue.jobs.remove(&job);
}

}  // namespace crosslane
