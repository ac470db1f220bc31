#include "wordpiece.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace crosslane {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMix = 0x9e3779b97f4a7c15;
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr size_t kShort = 7;   // bytes, which fit in a key beside their count
constexpr char kEnd = '\xff';  // of a spelling; UTF-8 has no such byte

uint64_t eight_at(const char* at) {
  uint64_t bytes;
  std::memcpy(&bytes, at, sizeof bytes);
  return bytes;
}

uint64_t key_of(std::string_view piece) {
  const uint64_t head = eight_at(piece.data()), size = piece.size();
  if (size <= kShort) return head << (64 - 8 * size) | size;
  const uint64_t hash = (std::rotl(head * kMix, 29) + eight_at(&piece[size - 8])) * kMix;
  return (hash ^ size << 8) & ~uint64_t(0xff);
}

uint16_t first_two(std::string_view piece) { return eight_at(piece.data()); }

bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

// There must be one. Most words take one step, so the loop's branch is predicted.
const char* next_space(const char* at) {
  for (;; at += 8) {
    const uint64_t others = eight_at(at) ^ ' ' * kEachByte;
    const uint64_t spaces = (others - kEachByte) & ~others & 0x80 * kEachByte;
    if (spaces) return at + std::countr_zero(spaces) / 8;
  }
}

}  // namespace

Pieces::Pieces(const Vocabulary& vocabulary, std::string_view prefix) : longest_(1 << 16, 1) {
  auto is_ours = [&](const auto& item) {
    return item.first.size() > prefix.size() && item.first.starts_with(prefix);
  };
  entries_.resize(std::bit_ceil(2 * size_t(std::ranges::count_if(vocabulary, is_ours)) + 1));
  for (const auto& item : vocabulary) {
    if (!is_ours(item)) continue;
    const size_t start = spellings_.size(), size = item.first.size() - prefix.size();
    spellings_.append(item.first, prefix.size()).append(kSlack, kEnd);
    const std::string_view piece(&spellings_[start], size);
    entries_[probe(piece)] = {key_of(piece), uint32_t(start), item.second};
    longest_[first_two(piece)] = std::max<size_t>(longest_[first_two(piece)], size);
    spellings_.resize(start + size + 1);
  }
}

// The piece's entry, or the empty one where it would go.
inline size_t Pieces::probe(std::string_view piece) const {
  const uint64_t key = key_of(piece);
  const size_t mask = entries_.size() - 1, size = piece.size();
  for (size_t at = (key ^ key >> 32) * kMix >> 32 & mask;; at = (at + 1) & mask) {
    const Entry& entry = entries_[at];
    if (entry.id < 0) return at;
    if (entry.key != key) continue;
    if (size <= kShort) return at;
    const auto spelling = std::string_view(spellings_).substr(entry.start);
    if (spelling.starts_with(piece) && spelling[size] == kEnd) return at;
  }
}

inline int32_t Pieces::take_longest(std::string_view& word) const {
  for (size_t size = std::min<size_t>(word.size(), longest_[first_two(word)]); size; --size) {
    if (!starts_character(word.data()[size])) continue;
    if (const int32_t id = entries_[probe({word.data(), size})].id; id >= 0) {
      word.remove_prefix(size);
      return id;
    }
  }
  return -1;
}

WordPiece::WordPiece(const Vocabulary& vocabulary, std::string_view prefix, int32_t unknown,
                     size_t max_word)
    : starts_(vocabulary, ""),
      continuations_(vocabulary, prefix),
      unknown_(unknown),
      max_word_(max_word) {}

// A word that is too long, or has a part that no piece spells, is one unknown token.
inline void WordPiece::encode_word(std::string_view word, Ids& ids) const {
  const size_t before = ids.size();
  if (word.size() <= max_word_ ||
      size_t(std::ranges::count_if(word, starts_character)) <= max_word_) {
    for (int32_t id = starts_.take_longest(word); id >= 0; id = continuations_.take_longest(word)) {
      ids.push_back(id);
      if (word.empty()) return;
    }
  }
  ids.resize(before);
  ids.push_back(unknown_);
}

void WordPiece::encode(std::string_view words, size_t enough, Ids& ids) const {
  const char* const end = words.data() + words.size();
  for (const char* at = words.data(); at < end && ids.size() < enough; ++at) {
    if (*at == ' ') continue;
    const char* space = next_space(at);
    encode_word({at, space}, ids);
    at = space;
  }
}

}  // namespace crosslane
