// WordPiece: from words in UTF-8 to ids, matching the longest piece first.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace crosslane {

using Ids = std::vector<int32_t>;
using Vocabulary = std::vector<std::pair<std::string_view, int32_t>>;

// Words are read eight bytes at a time, so this many bytes after one must be readable.
constexpr size_t kSlack = 8;

// A hash table from piece to id, with open addressing.
class Pieces {
 public:
  // Takes the pieces that start with `prefix`, less that.
  Pieces(const Vocabulary& vocabulary, std::string_view prefix);

  // The id of the longest piece that `word` starts with, which is then taken off; or else -1.
  int32_t take_longest(std::string_view& word) const;

 private:
  struct Entry {
    uint64_t key = 0;    // a short piece itself, or a hash of a long one
    uint32_t start = 0;  // in `spellings_`
    int32_t id = -1;
  };

  size_t probe(std::string_view piece) const;

  std::vector<Entry> entries_;
  std::string spellings_;
  std::vector<uint32_t> longest_;  // the most bytes in a piece, by its first two
};

class WordPiece {
 public:
  WordPiece(const Vocabulary& vocabulary, std::string_view prefix, int32_t unknown,
            size_t max_word);

  // Append the ids of words, each with spaces after it. It may stop once `ids` holds `enough`.
  void encode(std::string_view words, size_t enough, Ids& ids) const;

 private:
  void encode_word(std::string_view word, Ids& ids) const;

  Pieces starts_, continuations_;
  int32_t unknown_;
  size_t max_word_;  // characters
};

}  // namespace crosslane
