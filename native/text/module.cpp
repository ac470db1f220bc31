// From Python strings to a packed batch. engine/wordpiece.py is the one caller, and says when this
// applies.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "../unlocked.hpp"
#include "../view.hpp"
#include "wordpiece.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

using Ids = std::vector<int32_t>;

// Characters, or ids. Getting the GIL back can take far longer than fewer than these take.
constexpr size_t kLarge = 2048;

// A str's own storage, which can be read without the GIL while the str is held.
struct Text {
  const void* data;
  size_t length;
  int width;
};

// Each text's ids end to end. Where a span is left to the general tokenizer, ~(its index) stands
// in.
struct Draft {
  struct Span {
    size_t text, begin, end;
  };

  Ids ids;
  std::vector<size_t> ends;
  std::vector<Span> spans;

  void defer(Span span) {
    ids.push_back(~int32_t(spans.size()));
    spans.push_back(span);
  }
};

// Read `text` until it has given more than `room` ids.
template <class Char>
void draft_text(const WordPiece& wordpiece, const Char* text, size_t length, size_t room,
                size_t max_read, Draft& draft) {
  auto is_space = [](Char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; };
  const size_t index = draft.ends.size(), first_id = draft.ids.size();
  const size_t first_span = draft.spans.size();
  size_t deferred = 0, sure = 0;
  for (size_t at = 0; at < length && sure <= room;) {
    while (at < std::min(length, max_read) && is_space(text[at])) ++at;
    const size_t begin = at;
    while (at < length && at - begin <= WordPiece::kMaxChunk && !is_space(text[at])) ++at;
    // A text in another script is quicker to hand over whole than word by word.
    if (at >= max_read || at - begin > WordPiece::kMaxChunk || deferred > 4 + sure / 8) {
      draft.ids.resize(first_id);
      draft.spans.resize(first_span);
      draft.defer({index, 0, length});
      break;
    }
    if (!wordpiece.encode(text + begin, at - begin, draft.ids)) {
      draft.defer({index, begin, at});
      ++deferred;
    }
    sure = draft.ids.size() - first_id - deferred;
  }
  draft.ends.push_back(draft.ids.size());
}

Draft draft_texts(const WordPiece& wordpiece, const nb::tuple& strings, size_t room,
                  size_t max_read) {
  std::vector<Text> texts;
  size_t characters = 0;
  for (nb::handle string : strings) {
    PyObject* s = string.ptr();
    if (!PyUnicode_Check(s)) throw nb::type_error("a text must be a str");
    if (PyUnicode_GetLength(s) < 0) throw nb::python_error();  // this readies a legacy str too
    texts.push_back({PyUnicode_DATA(s), size_t(PyUnicode_GET_LENGTH(s)), int(PyUnicode_KIND(s))});
    characters += std::min(texts.back().length, max_read);
  }
  std::optional<Unlocked> unlocked;
  if (characters > kLarge) unlocked.emplace();
  Draft draft;
  for (auto [data, length, width] : texts) {
    auto read = [&, n = length](auto* text) {
      draft_text(wordpiece, text, n, room, max_read, draft);
    };
    if (width == 1) read(static_cast<const Py_UCS1*>(data));
    if (width == 2) read(static_cast<const Py_UCS2*>(data));
    if (width == 4) read(static_cast<const Py_UCS4*>(data));
  }
  return draft;
}

struct Packer {
  WordPiece wordpiece;
  Ids before, after;
  size_t room;
  int32_t first_position;
  size_t max_read;
  nb::object empty = nb::module_::import_("numpy").attr("empty");
  nb::object int32 = nb::module_::import_("numpy").attr("dtype")("int32");

  // Returns a Batch's tokens and offsets, and which texts were cut. `general` takes a list of
  // strings, and gives for each its ids, or at least the first `room` + 1.
  nb::tuple pack(const nb::list& list, const nb::callable& general) const {
    const nb::tuple texts(list);  // another thread may change the list
    const Draft draft = draft_texts(wordpiece, texts, room, max_read);
    std::vector<Ids> deferred;
    if (!draft.spans.empty()) {
      nb::list spans;
      for (auto [text, begin, end] : draft.spans) {
        PyObject* span = PyUnicode_Substring(nb::object(texts[text]).ptr(), begin, end);
        if (!span) throw nb::python_error();
        spans.append(nb::steal(span));
      }
      deferred = nb::cast<std::vector<Ids>>(general(spans));
    }

    const bool large = draft.ids.size() > kLarge || deferred.size() > kLarge / 64;
    std::optional<Unlocked> unlocked;
    if (large) unlocked.emplace();
    Ids ids, ends, truncated;
    ids.reserve(draft.ids.size() + draft.ends.size() * (before.size() + after.size()));
    auto append = [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); };
    for (size_t text = 0, at = 0; text < draft.ends.size(); ++text) {
      append(before);
      const size_t limit = ids.size() + room;
      for (; at < draft.ends[text]; ++at) {
        const int32_t id = draft.ids[at];
        id >= 0 ? ids.push_back(id) : append(deferred.at(~id));
      }
      if (ids.size() > limit) ids.resize(limit), truncated.push_back(text);
      append(after);
      ends.push_back(ids.size());
    }
    unlocked.reset();

    const nb::object tokens = empty(nb::make_tuple(3, ids.size()), int32);
    const nb::object offsets = empty(ends.size() + 1, int32);
    fill(View<int32_t>(tokens), View<int32_t>(offsets), ids, ends, large);
    return nb::make_tuple(tokens, offsets, truncated);
  }

  void fill(const View<int32_t>& tokens, const View<int32_t>& offsets, const Ids& ids,
            const Ids& ends, bool large) const {
    std::optional<Unlocked> unlocked;
    if (large) unlocked.emplace();
    std::copy(ids.begin(), ids.end(), tokens[0]);
    std::fill_n(tokens[1], ids.size(), 0);
    int32_t* at = offsets[0];
    *at = 0;
    for (int32_t end : ends) {
      std::iota(tokens[2] + *at, tokens[2] + end, first_position);
      *++at = end;
    }
  }
};

}  // namespace

NB_MODULE(_wordpiece, m) {
  nb::set_leak_warnings(false);
  nb::class_<Pieces>(m, "Pieces").def(nb::init<std::vector<std::pair<std::string, int32_t>>>());
  nb::class_<WordPiece>(m, "WordPiece")
      .def(nb::init<Pieces, Pieces, int32_t, size_t, bool, std::vector<std::string>>());
  nb::class_<Packer>(m, "Packer")
      .def(nb::init<WordPiece, Ids, Ids, size_t, int32_t, size_t>())
      .def("pack", &Packer::pack);
}

}  // namespace crosslane
