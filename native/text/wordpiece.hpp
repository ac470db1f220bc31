// BERT's tokenizer for printable ASCII: lower the case, split at punctuation, match longest first.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace crosslane {

// A hash table from piece to id, with open addressing.
class Pieces {
 public:
  explicit Pieces(const std::vector<std::pair<std::string, int32_t>>& pieces);

  // The id of the longest piece that `word` starts with, which is then taken off; or else -1.
  int32_t take_longest(std::string_view& word) const;

 private:
  struct Entry {
    uint32_t hash = 0, start = 0, length = 0;
    int32_t id = -1;
  };

  size_t probe(std::string_view piece, uint32_t hash) const;

  std::vector<Entry> entries_;
  std::string spellings_;
  size_t longest_ = 0;
};

class WordPiece {
 public:
  static constexpr size_t kMaxChunk = 200;

  // `reserved` are the added tokens, such as [SEP], in lower case.
  WordPiece(Pieces starts, Pieces continuations, int32_t unknown, size_t max_word, bool lowercase,
            std::vector<std::string> reserved);

  // Append the ids of a chunk: up to kMaxChunk characters between white space. Return false, and
  // append nothing, if it is not all printable ASCII or may hold an added token.
  template <class Char>
  bool encode(const Char* chunk, size_t length, std::vector<int32_t>& ids) const {
    char lower[kMaxChunk], exact[kMaxChunk];
    bool suspect = false;
    for (size_t i = 0; i < length; ++i) {
      const Char c = chunk[i];
      if (c <= ' ' || c > '~') return false;
      exact[i] = c;
      lower[i] = c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c;
      suspect |= starts_reserved_[lower[i]];
    }
    if (suspect && holds_reserved({lower, length})) return false;
    encode_ascii({lowercase_ ? lower : exact, length}, ids);
    return true;
  }

 private:
  bool holds_reserved(std::string_view chunk) const;
  void encode_ascii(std::string_view chunk, std::vector<int32_t>& ids) const;
  void encode_word(std::string_view word, std::vector<int32_t>& ids) const;

  Pieces starts_, continuations_;
  int32_t unknown_;
  size_t max_word_;
  bool lowercase_;
  std::vector<std::string> reserved_;
  std::array<bool, 256> starts_reserved_{};
};

}  // namespace crosslane
