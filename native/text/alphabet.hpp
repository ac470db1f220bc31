// What the tokenizer makes of each code point, as far as it has been asked.
//
// A character's spelling is its normal form in UTF-8, with a space wherever a word ends. To an
// uncased tokenizer, É is "e", a comma is " , ", and a soft hyphen is "".
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <string_view>

namespace crosslane {

enum class Kind : uint8_t {
  kUnseen,
  kPlain,
  kSuspect,  // an added token may start in it
  kUnsure,   // it has no spelling
};

// Any number of threads may look up, with no lock, while one learns.
class Alphabet {
 public:
  struct Letter {
    char spelling[14];
    uint8_t length;
  };

  Alphabet() {
    void* zeros = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (zeros == MAP_FAILED) throw std::bad_alloc();
    entries_.reset(static_cast<Entry*>(zeros));
  }

  Kind kind(char32_t c) const {
    return std::atomic_ref(entries_[c].kind).load(std::memory_order_acquire);
  }

  // Only once its kind has been seen to be plain or suspect. It never changes after that.
  const Letter& letter(char32_t c) const { return entries_[c].letter; }

  void learn(char32_t c, Kind kind, std::string_view spelling) {
    Entry& entry = entries_[c];
    if (entry.kind != Kind::kUnseen) return;
    entry.letter.length = spelling.copy(entry.letter.spelling, sizeof(Letter::spelling));
    if (entry.letter.length < spelling.size()) kind = Kind::kUnsure;
    std::atomic_ref(entry.kind).store(kind, std::memory_order_release);
  }

 private:
  struct Entry {
    Letter letter;
    Kind kind;
  };
  // Of address space. Memory is taken a page at a time, for the blocks of Unicode that are met.
  static constexpr size_t kBytes = 0x110000 * sizeof(Entry);
  struct Unmap {
    void operator()(Entry* entries) const { munmap(entries, kBytes); }
  };

  std::unique_ptr<Entry[], Unmap> entries_;
};

}  // namespace crosslane
