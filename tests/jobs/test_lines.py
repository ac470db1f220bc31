import pytest

from crosslane.errors import InputError
from crosslane.jobs.reading import Format


def test_text_is_a_line_each_and_its_id_is_the_line(read):
    result = read("a.txt", " a \r\n\n \t\nb\u2028c\x0cd\re", id_column="line")
    assert result.texts == [" a ", "b\u2028c\x0cd", "e"]
    assert result.ids == [1, 4, 5]
    assert (result.origin.blanks, result.origin.first_blank) == (2, 2)


def test_the_format_option_wins_over_the_name_and_the_content(read):
    assert read("a.csv", "id,text\n1,a\n", format=Format.TEXT).texts == ["id,text", "1,a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"column": "body"}, "has no columns"), ({"delimiter": ";"}, "are for CSV and TSV")],
)
def test_options_that_do_not_apply_are_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read("a.txt", "a\n", format=Format.TEXT, **options)


def test_json_ids_keep_their_type(read):
    ids = ['"007"', "7", "1.5", "null", str(2**70)]
    content = "".join(f'{{"id": {id_}, "text": "a"}}\n' for id_ in ids)
    assert read("a.jsonl", content, id_column="id").ids == ["007", 7, 1.5, None, 2**70]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "a.json", "a"])
def test_json_lines_as_people_write_them(read, name):
    content = '\ufeff{"Text ": "a", "n": NaN}\r\n\r\n{"text": null}\n"b"\n'
    result = read(name, content)
    assert (result.texts, result.places) == (["a", "", "b"], [1, 3, 4])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "b"', "not valid JSON .* at the end"),
        ("// a comment", "not valid JSON .* at '// a comment'"),
        ('{"a":' * 100_000, "not valid JSON"),
        ('[{"text": "b"}]', "a JSON array"),
        ("12", "not an object"),
        ("{}", "no column 'text'"),
        ('{"body": "b"}', r"no column 'text' \(found 'body'\)"),
        ('{"text": 12}', "'text' is a number"),
        ('{"text": ["b"]}', "'text' is an array"),
    ],
    ids=range(9),
)
def test_a_bad_json_line_is_named(read, line, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        read("a.jsonl", f'{{"text": "a"}}\n{line}\n')


@pytest.mark.parametrize("content", ['[\n {"text": "a"}\n]', '// made today\n{"text": "a"}\n'])
def test_faulty_json_without_a_suffix_is_not_read_as_text(read, content):
    with pytest.raises(InputError, match="taken for JSONL"):
        read("a", content)
