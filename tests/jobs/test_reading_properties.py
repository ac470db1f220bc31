import csv
import io
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.errors import InputError
from crosslane.jobs.reading import Format

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)

texts = st.text(st.sampled_from("ab \"',;|\t\r\n\\{é€上😀\u2028\x85"), max_size=12)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
marks = st.sampled_from(["", "\ufeff"])
encodings = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])


def csv_line(cells, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerow(cells)
    return file.getvalue().removesuffix("\r\n")


@quick
@given(
    st.lists(texts, max_size=6),
    st.permutations(["id", "text", "note"]),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], ["A title"], ["A title", ""]]),
    line_ends,
    marks,
    encodings,
)
def test_a_table_reads_back(read, values, names, delimiter, quoting, title, end, mark, encoding):
    rows = [{"id": f"0{i}", "text": text, "note": text[::-1]} for i, text in enumerate(values)]
    table = [names, *([row[name] for name in names] for row in rows)]
    lines = title + [csv_line(cells, delimiter=delimiter, quoting=quoting) for cells in table]
    content = (mark + end.join(lines)).encode(encoding)
    result = read("a.csv", content, id_column="id", quoting=True)
    assert (result.texts, result.ids) == (values, [row["id"] for row in rows])


@quick
@given(
    st.lists(st.tuples(texts, st.integers() | texts)), st.booleans(), line_ends, marks, encodings
)
def test_json_lines_read_back(read, rows, escape, end, mark, encoding):
    lines = [json.dumps({"text": text, "id": id_}, ensure_ascii=escape) for text, id_ in rows]
    result = read("a.jsonl", (mark + end.join(lines)).encode(encoding), id_column="id")
    assert list(zip(result.texts, result.ids, strict=True)) == rows


@quick
@given(st.lists(texts.map(lambda text: text.replace("\r", "").replace("\n", ""))), line_ends)
def test_every_text_points_at_its_line(read, lines, end):
    result = read("a.txt", "".join(line + end for line in lines), format=Format.TEXT)
    assert result.texts == [lines[place - 1] for place in result.places]
    assert len(result.texts) + result.origin.blanks == len(lines)


PIECES = [b"text", b"id", b"sep=", b"PAR1\x15", b"\xff\xfe", b"\xc3\xa9", b'{"text":', b"\r\n"]
PIECES += [bytes([byte]) for byte in b'",;\t\n\r \0\xe9\x81[}a1']


@settings(quick, max_examples=600)
@given(
    st.lists(st.sampled_from(PIECES), max_size=20).map(b"".join),
    st.sampled_from(["a", "a.csv", "a.tsv", "a.jsonl"]),
    st.sampled_from([{}, {"id_column": "id"}, {"header_line": 0}, {"header_line": 2}]),
)
def test_any_bytes_give_texts_or_a_message_with_the_name(read, content, name, options):
    try:
        outcome = read(name, content, **options)
    except InputError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert f"/{name}" in outcome
    else:
        assert outcome.places == sorted(set(outcome.places))
        assert not any("\ud800" <= c <= "\udfff" for text in outcome.texts for c in text)
