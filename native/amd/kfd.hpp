// All access to AMD's driver: a session in which this process is its own GPU debugger.
//
// Ending the session resumes every queue. Failures throw std::runtime_error.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <stdexcept>
#include <vector>

#include "abi.hpp"

namespace crosslane::amd {

class Kfd {
 public:
  // Null until the runtime has opened `device`. Opening it here would make a GPU process of one
  // that has no use for a GPU.
  static std::unique_ptr<Kfd> attach(const std::string& device) {
    std::error_code gone;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (read_symlink(entry, gone) != device) continue;
      std::unique_ptr<Kfd> kfd(new Kfd(std::stoi(entry.path().filename())));
      const auto copy = entry.path().parent_path() / std::to_string(kfd->file_);
      Version version{};  // a file that came through a fork is refused
      if (read_symlink(copy, gone) != device || kfd->call(kGetVersion, version)) continue;
      kfd->enable(version);
      return kfd;
    }
    return nullptr;
  }

  Kfd(const Kfd&) = delete;
  ~Kfd() {
    if (is_enabled_ && process_ == getpid()) {
      // A runtime that starts or ends just now would wait for ever, so it is answered in advance.
      // The driver keeps an answer that is not needed, and a later wait is then skipped.
      let_runtime_go();
      DebugTrap args = trap(Op::kDisable);
      call(kDebugTrap, args);
    }
    for (const int file : {file_, news_[0], news_[1]}) close(file);
  }

  // Sleeps, for less than a second. True, and sooner, if a queue was made or the runtime changed.
  bool wait_for_news(double seconds) {
    pollfd pipe{news_[0], POLLIN, 0};
    const timespec limit{0, long(seconds * 1e9)};
    if (ppoll(&pipe, 1, &limit, nullptr) <= 0) return false;
    if (pipe.revents & POLLNVAL) throw std::runtime_error("the program has closed our files");
    for (char bytes[256]; read(news_[0], bytes, sizeof bytes) > 0;) continue;
    return true;
  }

  // Under a debugger, the runtime's start and its end both wait for this. New queues hide them, so
  // call it after `queues`.
  void answer_runtime() {
    if (runtime_is_waiting()) let_runtime_go();
  }

  // A queue cannot be suspended before it has been reported as new. One that is listed while it is
  // being made is reported so twice.
  std::vector<QueueEntry> queues() {
    std::set<uint32_t> fresh;
    for (std::vector<QueueEntry> entries(64);;) {
      DebugTrap args = trap(Op::kQueueSnapshot);
      args.snapshot = {kQueueIsNew, entries.data(), uint32_t(entries.size()), sizeof(QueueEntry)};
      check(call(kDebugTrap, args), "list the queues");
      const bool is_whole = args.snapshot.count <= entries.size();
      entries.resize(args.snapshot.count);
      for (QueueEntry& entry : entries) {
        if (entry.exceptions & kQueueIsNew) fresh.insert(entry.id);
      }
      if (!is_whole) continue;
      for (QueueEntry& entry : entries) entry.exceptions |= fresh.count(entry.id) * kQueueIsNew;
      return entries;
    }
  }

  // Suspends or resumes. Ids that were not moved gain kIdError or kIdInvalid.
  void move(Op op, std::span<uint32_t> ids) {
    for (size_t at = 0; at < ids.size(); at += kMostIds) {
      const auto part = ids.subspan(at, std::min(kMostIds, ids.size() - at));
      DebugTrap args = trap(op);
      if (op == Op::kSuspend) args.suspend = {0, part.data(), uint32_t(part.size()), 0};
      if (op == Op::kResume) args.resume = {part.data(), uint32_t(part.size()), 0};
      const int error = call(kDebugTrap, args);
      if (error == EPERM && queues().empty()) {  // the runtime has just ended
        for (uint32_t& id : part) id |= kIdInvalid;
      } else if (error == EPERM) {
        throw std::runtime_error(
            "KFD will not suspend its queues. Either a GPU older than the MI200 and RDNA 3 already "
            "has a guest or a debugger, or the ROCm runtime has not registered; update ROCm");
      } else {
        check(error, op == Op::kSuspend ? "suspend the queues" : "resume the queues");
      }
    }
  }

  // The driver deals a mask's bits to the chiplets in turn, so the first `units` are spread evenly.
  void confine(uint32_t id, uint32_t units) {
    std::vector<uint32_t> mask((units + 31) / 32);
    for (uint32_t bit = 0; bit < units; ++bit) mask[bit / 32] |= 1u << bit % 32;
    CuMask args{id, uint32_t(32 * mask.size()), mask.data()};
    const int error = call(kSetCuMask, args);
    if (error != EFAULT) check(error, "set a CU mask");  // else the queue is gone
  }

 private:
  static constexpr size_t kMostIds = 1024;

  explicit Kfd(int file) : file_(fcntl(file, F_DUPFD_CLOEXEC, 3)) {}

  void enable(Version version) {
    if (version.major == 1 && version.minor < 13) {
      throw std::runtime_error("KFD 1." + std::to_string(version.minor) +
                               " cannot suspend queues; install a driver with 1.13 or later");
    }
    check(pipe2(news_, O_CLOEXEC | O_NONBLOCK) ? errno : 0, "be given a pipe");
    RuntimeInfo info{};
    DebugTrap args = trap(Op::kEnable);
    args.enable = {kQueueIsNew | kRuntimeChanged, &info, sizeof info, uint32_t(news_[1])};
    const int error = call(kDebugTrap, args);
    if (error == EALREADY) throw std::runtime_error("a GPU debugger is attached; run without it");
    if (error == EINVAL) {
      throw std::runtime_error("KFD's hardware scheduling is off; unset amdgpu.sched_policy");
    }
    check(error, "start a debug session");
    is_enabled_ = true;
  }

  bool runtime_is_waiting() {
    DebugTrap args = trap(Op::kQueryEvent);
    args.event = {kRuntimeChanged, 0, 0};
    return !call(kDebugTrap, args) && args.event.exceptions & kRuntimeChanged;
  }

  void let_runtime_go() {
    DebugTrap args = trap(Op::kSendRuntimeEvent);
    args.event = {kRuntimeChanged, 0, 0};
    call(kDebugTrap, args);
  }

  DebugTrap trap(Op op) const { return {uint32_t(process_), op, {}}; }

  // Returns errno, or zero.
  template <class Args>
  int call(uint32_t request, Args& args) const {
    for (const Args given = args; ioctl(file_, request, &args) < 0; args = given) {
      if (errno != EINTR) return errno;
    }
    return 0;
  }

  static void check(int error, const std::string& what) {
    if (error) throw std::runtime_error("KFD could not " + what + ": " + std::strerror(error));
  }

  const int file_;
  const pid_t process_ = getpid();
  int news_[2] = {-1, -1};
  bool is_enabled_ = false;
};

}  // namespace crosslane::amd
