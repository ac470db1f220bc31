// A gate's page in this process: private, or a file in shared memory that only its user can open.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

#include "page.hpp"

namespace crosslane {

// A GPU's gate is named by the 16 bytes of its UUID, which no CUDA_VISIBLE_DEVICES changes.
inline std::string gate_path(const unsigned char* uuid) {
  std::string path = "/dev/shm/crosslane-gate-v" + std::to_string(GatePage::kVersion) + "-" +
                     std::to_string(geteuid()) + "-";
  for (int i = 0; i < 16; ++i) {
    for (int shift : {4, 0}) path += "0123456789abcdef"[uuid[i] >> shift & 15];
  }
  return path;
}

class Mapping {
 public:
  // An empty path gives a private page. Throws std::runtime_error.
  explicit Mapping(const std::string& path) {
    try {
      if (!path.empty()) open_file(path);
      const int kind = path.empty() ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
      void* at = mmap(nullptr, GatePage::kBytes, PROT_READ | PROT_WRITE, kind, file_, 0);
      if (at == MAP_FAILED) fail(path, std::strerror(errno));
      page_ = static_cast<GatePage*>(at);
    } catch (...) {
      if (file_ >= 0) close(file_);
      throw;
    }
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    munmap(page_, GatePage::kBytes);
    if (file_ >= 0) close(file_);
  }

  GatePage& page() const { return *page_; }

  // Say that this process has online lanes, until it ends. The kernel keeps the count.
  void serve() const {
    flock lock = whole_file(F_RDLCK);
    if (file_ >= 0) fcntl(file_, F_OFD_SETLK, &lock);
  }

  // Whether any other Mapping of the file has called `serve`. If that cannot be told, it has.
  bool is_served() const {
    flock lock = whole_file(F_WRLCK);
    return fcntl(file_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  using flock = struct ::flock;

  static flock whole_file(short type) {
    flock lock{};
    lock.l_type = type;
    return lock;
  }

  [[noreturn]] static void fail(const std::string& path, const char* cause) {
    throw std::runtime_error("cannot open the gate " + path + ": " + cause);
  }

  void open_file(const std::string& path) {
    file_ = open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    struct stat status;
    if (file_ < 0 || fstat(file_, &status)) fail(path, std::strerror(errno));
    if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077) {
      fail(path, "it is not a file that only this user can open; delete it");
    }
    if (int error = posix_fallocate(file_, 0, GatePage::kBytes)) fail(path, std::strerror(error));
  }

  int file_ = -1;
  GatePage* page_ = nullptr;
};

}  // namespace crosslane
