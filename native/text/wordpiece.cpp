#include "wordpiece.hpp"

#include <algorithm>
#include <bit>

namespace crosslane {
namespace {

uint32_t hash_of(std::string_view piece) {
  uint64_t hash = 0;
  for (char c : piece) hash = hash * 129 + c;
  return hash * 0x9e3779b97f4a7c15 >> 32;
}

bool is_alphanumeric(char c) {
  return (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z');
}

}  // namespace

Pieces::Pieces(const std::vector<std::pair<std::string, int32_t>>& pieces)
    : entries_(std::bit_ceil(2 * pieces.size() + 1)) {
  for (const auto& [piece, id] : pieces) {
    const uint32_t hash = hash_of(piece);
    entries_[probe(piece, hash)] = {hash, uint32_t(spellings_.size()), uint32_t(piece.size()), id};
    spellings_ += piece;
    longest_ = std::max(longest_, piece.size());
  }
}

// The piece's entry, or the empty one where it would go.
size_t Pieces::probe(std::string_view piece, uint32_t hash) const {
  const size_t mask = entries_.size() - 1;
  for (size_t at = hash & mask;; at = (at + 1) & mask) {
    const Entry& entry = entries_[at];
    if (entry.id < 0) return at;
    if (entry.hash == hash && piece == std::string_view(&spellings_[entry.start], entry.length)) {
      return at;
    }
  }
}

int32_t Pieces::take_longest(std::string_view& word) const {
  for (auto piece = word.substr(0, longest_); !piece.empty(); piece.remove_suffix(1)) {
    if (const int32_t id = entries_[probe(piece, hash_of(piece))].id; id >= 0) {
      word.remove_prefix(piece.size());
      return id;
    }
  }
  return -1;
}

WordPiece::WordPiece(Pieces starts, Pieces continuations, int32_t unknown, size_t max_word,
                     bool lowercase, std::vector<std::string> reserved)
    : starts_(std::move(starts)),
      continuations_(std::move(continuations)),
      unknown_(unknown),
      max_word_(max_word),
      lowercase_(lowercase),
      reserved_(std::move(reserved)) {
  for (const std::string& token : reserved_) starts_reserved_[uint8_t(token[0])] = true;
}

bool WordPiece::holds_reserved(std::string_view chunk) const {
  return std::any_of(reserved_.begin(), reserved_.end(),
                     [&](const std::string& token) { return chunk.find(token) != chunk.npos; });
}

void WordPiece::encode_ascii(std::string_view chunk, std::vector<int32_t>& ids) const {
  while (!chunk.empty()) {
    size_t length = 0;
    while (length < chunk.size() && is_alphanumeric(chunk[length])) ++length;
    length = std::max<size_t>(length, 1);  // each punctuation mark is a word
    encode_word(chunk.substr(0, length), ids);
    chunk.remove_prefix(length);
  }
}

// A word that is too long, or has a part that no piece spells, is one unknown token.
void WordPiece::encode_word(std::string_view word, std::vector<int32_t>& ids) const {
  const size_t before = ids.size();
  if (word.size() <= max_word_) {
    for (int32_t id = starts_.take_longest(word); id >= 0; id = continuations_.take_longest(word)) {
      ids.push_back(id);
    }
    if (word.empty()) return;
  }
  ids.resize(before);
  ids.push_back(unknown_);
}

}  // namespace crosslane
