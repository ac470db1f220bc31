// From Python strings to ids, or to a packed batch. engine/_wordpiece.pyi describes it, and
// engine/wordpiece.py says when it applies.
#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "../unlocked.hpp"
#include "../view.hpp"
#include "reader.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

// Characters, or ids. Getting the GIL back can take far longer than fewer than these take.
constexpr size_t kLarge = 2048;
// Characters that one call learns. It hands over any others, so that no text can stall it.
constexpr size_t kMostLearned = 4096;

template <class Work>
auto unlocked_if_large(size_t size, Work work) {
  std::optional<Unlocked> unlocked;
  if (size > kLarge) unlocked.emplace();
  return work();
}

// Python code may give up the GIL, and then meet the end that `Unlocked` describes.
template <class... Arguments>
nb::object call_back(const nb::callable& function, const Arguments&... arguments) {
  try {
    return function(arguments...);
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

// The strs' own storage, which can be read without the GIL while they are held.
class Texts {
 public:
  Texts(const nb::list& list, size_t max_read) : strings_(list) {  // a thread may change the list
    texts_.reserve(strings_.size());
    for (nb::handle string : strings_) {
      PyObject* s = string.ptr();
      if (!PyUnicode_Check(s)) throw nb::type_error("a text must be a str");
      if (PyUnicode_GetLength(s) < 0) throw nb::python_error();  // this readies a legacy str too
      texts_.push_back(
          {PyUnicode_DATA(s), size_t(PyUnicode_GET_LENGTH(s)), int(PyUnicode_KIND(s))});
      characters_ += std::min(texts_.back().length, max_read);
    }
  }

  template <class Visit>
  void each(Visit visit) const {
    unlocked_if_large(characters_, [&] {
      for (auto [data, length, width] : texts_) {
        if (width == 1) visit(std::span(static_cast<const Py_UCS1*>(data), length));
        if (width == 2) visit(std::span(static_cast<const Py_UCS2*>(data), length));
        if (width == 4) visit(std::span(static_cast<const Py_UCS4*>(data), length));
      }
    });
  }

  nb::object part(Draft::Span span) const {
    PyObject* part =
        PyUnicode_Substring(nb::object(strings_[span.text]).ptr(), span.begin, span.end);
    if (!part) throw nb::python_error();
    return nb::steal(part);
  }

 private:
  struct Text {
    const void* data;
    size_t length;
    int width;
  };

  nb::tuple strings_;
  std::vector<Text> texts_;
  size_t characters_ = 0;
};

// A Reader, with Python to teach it and to take what it hands over.
class Tokenizer {
 public:
  Tokenizer(const nb::dict& vocabulary, std::string_view prefix, int32_t unknown, size_t max_word,
            std::vector<std::string> added, size_t max_read, nb::callable spell)
      : reader_({viewed(vocabulary), prefix, unknown, max_word}, std::move(added), max_read),
        spell_(std::move(spell)) {}

  Rows read(const nb::list& list, size_t count, const nb::callable& general) {
    const Texts texts(list, reader_.max_read());
    auto drafted = [&] {
      Draft draft;
      texts.each([&](auto text) { reader_.read(text, count, draft); });
      return draft;
    };
    Draft draft = drafted();
    if (draft.met_unseen) {
      learn(texts);
      draft = drafted();
    }
    if (draft.spans.empty()) return draft;
    nb::list spans;
    for (const Draft::Span& span : draft.spans) spans.append(texts.part(span));
    const auto ids = nb::cast<std::vector<Ids>>(call_back(general, spans, count));
    return unlocked_if_large(draft.ids.size() + ids.size(), [&] { return draft.completed(ids); });
  }

  nb::list leading_ids(const nb::list& texts, size_t count, const nb::callable& general) {
    const Rows rows = read(texts, count, general);
    nb::list lists;
    for (size_t row = 0; row < rows.ends.size(); ++row) {
      lists.append(Ids(rows[row].begin(), rows[row].end()));
    }
    return lists;
  }

 private:
  static Vocabulary viewed(const nb::dict& pieces) {
    Vocabulary vocabulary;
    for (auto [piece, id] : pieces) {
      vocabulary.emplace_back(nb::cast<std::string_view>(piece), nb::cast<int32_t>(id));
    }
    return vocabulary;
  }

  // The GIL lets one thread teach at a time, and `spell_` offers it to others at each character.
  void learn(const Texts& texts) {
    std::set<char32_t> unseen;
    texts.each([&](auto text) { reader_.find_unseen(text, kMostLearned, unseen); });
    for (const char32_t c : unseen) {
      const nb::object spelling = call_back(spell_, uint32_t(c));
      if (spelling.is_none()) {
        reader_.teach_unsure(c);
      } else {
        reader_.teach(c, nb::cast<std::string_view>(spelling));
      }
    }
  }

  Reader reader_;
  nb::callable spell_;
};

// How many ids each text of a pair keeps. It is `_share` of engine/packing.py.
std::pair<size_t, size_t> share(size_t room, size_t first, size_t second) {
  const size_t shorter = std::min({first, second, room / 2});
  const size_t longer = std::min(std::max(first, second), room - shorter);
  return first > second ? std::pair(longer, shorter) : std::pair(shorter, longer);
}

struct Packer {
  Ids before, between, after;
  int32_t second_type;
  size_t max_length;
  int32_t first_position;
  nb::object empty = nb::module_::import_("numpy").attr("empty");
  nb::object int32 = nb::module_::import_("numpy").attr("dtype")("int32");

  nb::tuple pack(Tokenizer& tokenizer, const nb::list& texts, const std::optional<Ids>& query,
                 const nb::callable& general) const {
    const size_t own = before.size() + (query ? between.size() : 0) + after.size();
    require(own <= max_length, "the special tokens are longer than the model's limit");
    const size_t room = max_length - own, asked = query ? query->size() : 0;
    // Reading past the query's length shows which of the two is the longer.
    const Rows rows = tokenizer.read(texts, std::max(room, asked) + 1, general);

    const size_t count = rows.ends.size();
    size_t total = 0;
    Ids truncated;
    for (size_t row = 0; row < count; ++row) {
      total += own + std::min(asked + rows[row].size(), room);
      if (asked + rows[row].size() > room) truncated.push_back(row);
    }
    const nb::object tokens = empty(nb::make_tuple(3, total), int32);
    const nb::object offsets = empty(count + 1, int32);
    const View<int32_t> out(tokens), ends(offsets);
    unlocked_if_large(total, [&] {
      int32_t at = ends[0][0] = 0;
      auto put = [&](std::span<const int32_t> ids, int32_t type) {
        std::ranges::copy(ids, out[0] + at);
        std::fill_n(out[1] + at, ids.size(), type);
        at += ids.size();
      };
      for (size_t row = 0; row < count; ++row) {
        const auto [first, second] = share(room, asked, rows[row].size());
        put(before, 0);
        if (query) put(std::span(*query).first(first), 0), put(between, 0);
        put(rows[row].first(second), query ? second_type : 0);
        put(after, query ? second_type : 0);
        std::iota(out[2] + ends[0][row], out[2] + at, first_position);
        ends[0][row + 1] = at;
      }
    });
    return nb::make_tuple(tokens, offsets, truncated);
  }
};

}  // namespace

NB_MODULE(_wordpiece, m) {
  nb::set_leak_warnings(false);
  nb::class_<Tokenizer>(m, "WordPiece")
      .def(nb::init<nb::dict, std::string_view, int32_t, size_t, std::vector<std::string>, size_t,
                    nb::callable>())
      .def("leading_ids", &Tokenizer::leading_ids);
  nb::class_<Packer>(m, "Packer")
      .def(nb::init<Ids, Ids, Ids, int32_t, size_t, int32_t>())
      .def("pack", &Packer::pack, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace crosslane
