// BERT's tokenizer, less what it is not sure of. Nothing here needs the GIL.
//
// That tokenizer never looks across ASCII white space, so a run of characters between such spaces
// can be left to `tokenizers` on its own.
#pragma once

#include <algorithm>
#include <cstring>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "alphabet.hpp"
#include "wordpiece.hpp"

namespace crosslane {

// Each text's ids, end to end.
struct Rows {
  std::span<const int32_t> operator[](size_t row) const {
    return {ids.data() + (row ? ends[row - 1] : 0), ids.data() + ends[row]};
  }
  void end_row() { ends.push_back(ids.size()); }

  Ids ids;
  std::vector<size_t> ends;
};

// Rows in which ~(its index) stands in for each span that is left to `tokenizers`.
struct Draft : Rows {
  struct Span {
    size_t text, begin, end;
  };

  Rows completed(const std::vector<Ids>& ids_of_spans) const {
    Rows rows;
    for (size_t row = 0; row < ends.size(); ++row) {
      for (const int32_t id : (*this)[row]) {
        const std::span more = id < 0 ? std::span(ids_of_spans.at(~id)) : std::span(&id, 1);
        rows.ids.insert(rows.ids.end(), more.begin(), more.end());
      }
      rows.end_row();
    }
    return rows;
  }

  std::vector<Span> spans;
  std::unordered_map<std::u32string, int32_t> stand_ins;  // so that a run is handed over once
  bool met_unseen = false;
  std::string words;  // scratch
};

class Reader {
 public:
  // `added` are the normal forms of the added tokens, such as [sep]. None is empty or has a space.
  Reader(WordPiece wordpiece, std::vector<std::string> added, size_t max_read)
      : wordpiece_(std::move(wordpiece)), added_(std::move(added)), max_read_(max_read) {}

  // Add a row with all of the text's ids, or at least the first `count`.
  template <class Char>
  void read(std::span<const Char> text, size_t count, Draft& draft) const {
    auto is_space = [](Char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; };
    const size_t index = draft.ends.size(), limit = std::min(text.size(), max_read_);
    const size_t first_id = draft.ids.size(), first_span = draft.spans.size();
    size_t handed = 0, doubted = 0;  // up to `doubted`, the text is taken a run at a time
    for (size_t at = 0; at < text.size() && draft.ids.size() < first_id + handed + count;) {
      const bool is_one_run = at < doubted;
      while (at < limit && is_space(text[at])) ++at;
      size_t end = std::min(at + (is_one_run ? 0 : kStride), limit);
      while (end < limit && !is_space(text[end])) ++end;
      const auto stretch = text.subspan(at, end - at);
      const size_t sure = draft.ids.size() - first_id - handed;

      // A text that is mostly doubtful is quicker to hand over whole than run by run.
      if ((end == limit && limit < text.size()) || handed > 4 + sure / 8) {
        draft.ids.resize(first_id);
        if (draft.spans.size() > first_span) draft.stand_ins.clear();
        draft.spans.resize(first_span);
        draft.ids.push_back(~int32_t(first_span));
        draft.spans.push_back({index, 0, text.size()});
        break;
      }
      if (const auto words = spell(stretch, draft); !words.empty()) {
        wordpiece_.encode(words, first_id + handed + count, draft.ids);
      } else if (is_one_run) {
        const auto [found, is_new] = draft.stand_ins.try_emplace({stretch.begin(), stretch.end()},
                                                                 ~int32_t(draft.spans.size()));
        if (is_new) draft.spans.push_back({index, at, end});
        draft.ids.push_back(found->second);
        ++handed;
      } else {
        doubted = end;
        continue;
      }
      at = end;
    }
    draft.end_row();
  }

  template <class Char>
  void find_unseen(std::span<const Char> text, size_t most, std::set<char32_t>& unseen) const {
    for (const Char c : text.first(std::min(text.size(), max_read_))) {
      if (alphabet_.kind(c) == Kind::kUnseen && unseen.size() < most) unseen.insert(c);
    }
  }

  // One thread at a time may teach, while any number read.
  void teach(char32_t c, std::string_view spelling) {
    auto starts_here = [&](const std::string& token) {
      return spelling.find(token[0]) != spelling.npos;
    };
    const bool is_suspect = std::ranges::any_of(added_, starts_here);
    alphabet_.learn(c, is_suspect ? Kind::kSuspect : Kind::kPlain, spelling);
  }
  void teach_unsure(char32_t c) { alphabet_.learn(c, Kind::kUnsure, ""); }

  size_t max_read() const { return max_read_; }

 private:
  // Characters that are spelled in one go, with no branch at each word's end to mispredict.
  static constexpr size_t kStride = 128;

  // The stretch's words, with a space after the last. Empty if it must be handed over.
  template <class Char>
  std::string_view spell(std::span<const Char> stretch, Draft& draft) const {
    const size_t most = (stretch.size() + 1) * sizeof(Alphabet::Letter) + kSlack;
    if (draft.words.size() < most) draft.words.resize(most);
    char* out = draft.words.data();
    bool is_suspect = false;
    for (const Char c : stretch) {
      if (const Kind kind = alphabet_.kind(c); kind != Kind::kPlain) [[unlikely]] {
        draft.met_unseen |= kind == Kind::kUnseen;
        if (kind != Kind::kSuspect) return {};
        is_suspect = true;
      }
      const Alphabet::Letter& letter = alphabet_.letter(c);
      const size_t length = letter.length;
      std::memcpy(out, &letter, sizeof letter);
      out += length;
    }
    *out++ = ' ';
    const std::string_view words(draft.words.data(), out);
    return is_suspect && may_hold_added(words) ? std::string_view() : words;
  }

  // An added token is matched in the text or in its normal form. Either way its own form shows.
  bool may_hold_added(std::string_view words) const {
    std::string normal(words);
    std::erase(normal, ' ');
    return std::ranges::any_of(
        added_, [&](const std::string& token) { return normal.find(token) != normal.npos; });
  }

  Alphabet alphabet_;
  WordPiece wordpiece_;
  std::vector<std::string> added_;
  size_t max_read_;
};

}  // namespace crosslane
