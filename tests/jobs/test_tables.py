import pytest

from crosslane.errors import InputError
from crosslane.jobs.reading import Format

TEXTS = ["tea, please", 'a "b"']
SAVED_AS = {
    "clean": 'id,text\n007,"tea, please"\n8,"a ""b"""\n',
    "no final line end": 'id,text\n007,"tea, please"\n8,"a ""b"""',
    "mixed line ends": 'id,text\r007,"tea, please"\r\n8,"a ""b"""\n',
    "semicolons": 'id;text\n007;tea, please\n8;a "b"\n',
    "tabs": 'id\ttext\n007\ttea, please\n8\ta "b"\n',
    "bars": 'id|text\n007|tea, please\n8|a "b"\n',
    "excel hint": 'sep=~\nid~text\n007~tea, please\n8~a "b"\n',
    "blank rows": '\nid,text\n\n007,"tea, please"\n,\n  \n8,"a ""b"""\n,\n\n',
    "title": 'Orders,\nid,text\n007,"tea, please"\n8,"a ""b"""\n',
    "export details": 'From,shop,\nOn,Monday,\n,,\nn,id,text\n1,007,"tea, please"\n2,8,"a ""b"""\n',
    "untidy names": ' ID ,Text\xa0\n007,"tea, please"\n8,"a ""b"""\n',
    "padded": 'id, text\n007, "tea, please"\n8, "a ""b"""\n',
    "trailing delimiter": 'id,text,\n007,"tea, please",\n8,"a ""b""",\n',
    "wrapped name": '"a\nnote",text,id\nx,"tea, please",007\ny,"a ""b""",8\n',
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    result = read("a.CSV", content, id_column="id")
    assert (result.texts, result.ids) == (TEXTS, ["007", "8"])


@pytest.mark.parametrize(
    "form", ["clean", "semicolons", "tabs", "excel hint", "bars", "blank rows", "padded"]
)
def test_a_table_is_recognized_without_its_suffix(read, form):
    result = read("a.txt", SAVED_AS[form])
    assert result.texts == TEXTS
    assert "see --format" in result.decisions


def test_a_wrong_guess_of_a_table_shows_the_way_out(read):
    with pytest.raises(InputError, match="taken for CSV; see --format"):
        read("a.txt", "red,green\nblue\n")


def test_prose_is_not_taken_for_a_table(read):
    lines = ["We index images, text, and sound", "Yes, no, maybe"]
    assert read("a.txt", "\n".join(lines)).texts == lines


def test_rows_know_their_lines_and_blanks_are_counted(read):
    result = read("a.csv", 'Title\n\nid,text\n1,"a\r\n\r\nb"\n\n2,\n,\n3,c\n')
    assert result.texts == ["a\r\n\r\nb", "", "c"]
    assert result.places == [4, 8, 10]
    assert (result.origin.blanks, result.origin.first_blank) == (2, 7)
    assert "line 3 as the header" in result.decisions


def test_one_column_may_hold_bare_commas(read):
    content = 'text\ntea, please\n"milk, ""cold"""\n""\n\na;b,"c"\n'
    assert read("a.csv", content).texts == ["tea, please", 'milk, "cold"', "", 'a;b,"c"']


def test_a_very_long_field_is_read(read):
    assert read("a.csv", f'id,text\n1,"{"a " * 500_000}"\n').texts == ["a " * 500_000]


def test_an_exact_name_wins(read):
    assert read("a.csv", "Text,text\na,b\n").texts == ["b"]
    assert read("a.csv", "Text,text\na,b\n", column="Text").texts == ["a"]


@pytest.mark.parametrize("content", ["", "\ufeff", "\n\n", "id,text\n"])
def test_an_empty_table_has_no_records(read, content):
    assert read("a.csv", content).texts == []


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ("1\ta, b\n2\tc\n", {"header_line": 0, "column": "2"}, ["a, b", "c"]),
        ("1;a, b\n2;c\n3;d\n", {"header_line": 0, "column": "2"}, ["a, b", "c", "d"]),
        ('a, b\nc\n"d, e"\n', {"header_line": 0}, ["a, b", "c", "d, e"]),
        ("a,b\nid,text\n1,x\n", {"header_line": 2}, ["x"]),
        ("id:text\n1:a,b\n", {"delimiter": ":"}, ["a,b"]),
        ('id\ttext\n1\t"Hi" he said\n', {"quoting": False}, ['"Hi" he said']),
        ('id\ttext\n1\t"a\n2\tb"\n', {"quoting": False}, ['"a', 'b"']),
        ('id\ttext\n1\t"a\n2\tb"\n', {"quoting": True}, ["a\n2\tb"]),
    ],
)
def test_options_settle_what_is_ambiguous(read, content, options, texts):
    assert read("a.csv", content, **options).texts == texts


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,body\n1,a\n", {}, r"line 1: there is no column 'text' \(found 'id', 'body'\)"),
        ("Title\n\nid;body\n1;a\n", {}, r"line 3: .*\(found 'id', 'body'\)"),
        ("first review\nsecond review\n", {}, "--header-line 0"),
        ("1,a\n2,b\n", {"header_line": 0}, r"found '1', '2'\); choose one with --column"),
        ("id,text\n1,a\n", {"id_column": "key"}, "no column 'key'.*--id-column"),
        ("text,text\na,b\n", {}, "2 columns are named 'text'"),
        ("name,type\ntitle,text\nage,number\n", {}, "line 2: .*--header-line 2"),
        ("Text\n\nid,text\n1,a\n", {}, "line 3: .*--header-line 3"),
        ("id,text\n1,a\n2,b, c\n", {}, "line 3: the row has 3 fields, but line 1 has 2"),
        ("id,text,note\n1,a, b,\n", {}, "line 2: the row has 4 fields"),
        ("id,text\n1,a\nb\n", {}, "line 3: the row has 1 field,"),
        ("id,text\n1,a\nid,text\n2,b\n", {}, "line 3: the header is repeated"),
        ('id,text\n1,a\n2,"b\n3,c\n', {}, "line 3: a quoted field is never closed"),
        ('id,text\n1,"a\n2,"b"\n', {}, "line 2: a quoted field is followed by more text"),
        ('id\ttext\n1\t"a\n2\tb"\n', {}, "line 2: a quote joins this line to line 3"),
        ("id,text\n1,a\n", {"header_line": 9}, "line 9: there is no header here"),
        ("id,text\n1,a\n", {"header_line": 10**30}, "--header-line is at most"),
        ("id,text\n1,a\n", {"delimiter": "::"}, "cannot be a delimiter"),
        ("\n" * 60 + "id,text\n1,a\n", {}, "blank; give --header-line"),
    ],
)
def test_a_fault_is_named(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read("a.csv", content, **options)


@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
@pytest.mark.parametrize("header", ["id,type,body", ",type,body"])
def test_a_row_under_a_blank_line_is_not_taken_for_the_header(read, header, end):
    content = end.join([header, "1,image,A cat", "", "2,text,Hello", "3,image,Bye"])
    with pytest.raises(InputError, match=r"--header-line \d or --header-line 1"):
        read("a.csv", content)
    assert read("a.csv", content, column="body").texts == ["A cat", "Hello", "Bye"]


def test_a_guessed_header_below_the_first_line_must_be_confirmed(read):
    lines = ["Buy milk", "Call Ann", "email, text, phone", "Thanks, Bob, bye"]
    content = "\n".join(lines)
    with pytest.raises(InputError, match=r"line 3: .*--format text.*--format csv"):
        read("a", content)
    assert read("a", content, format=Format.TEXT).texts == lines
    assert read("a", content, format=Format.CSV).texts == ["Bob"]
    assert read("a", content, column="text").texts == ["Bob"]


def test_a_guessed_table_never_skips_to_a_late_header(read):
    with pytest.raises(InputError, match=r"--format\), line 1: there is no column 'text'"):
        read("a", "red,green\n" + "blue\n" * 20 + "email,text,phone\na,b,c\n")


@pytest.mark.parametrize("content", ["id,review text\n1,good", "Review ID\tReview\n1\tfirst"])
def test_a_table_with_no_text_column_is_not_read_as_text(read, content):
    with pytest.raises(InputError, match=r"taken for .SV.*--column"):
        read("a", content)


@pytest.mark.parametrize("content", ["one\ntwo", "\tone cat\n\ttwo cats", "one\t1 2\ntwo"])
def test_a_guess_of_plain_text_is_stated(read, content):
    result = read("a", content)
    assert result.texts == content.split("\n")
    assert "Read as plain text" in result.decisions
    assert read("a", content, format=Format.TEXT).decisions == ""
