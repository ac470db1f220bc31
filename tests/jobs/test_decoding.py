import bz2
import gzip
import lzma

import pytest

from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions, decoding, open_source

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SCRIPTS = {
    "ascii": ["plain", "words"],
    "western": ["café crème", "Größe: 5 €"],
    "cyrillic": ["привет", "мир"],
    "chinese": ["上海的天气很好", "我们一起上学"],
    "japanese": ["これはてすとです", "ありがとう"],
    "emoji": ["ok 👩‍💻", "✅"],
}


@pytest.mark.parametrize("texts", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_unicode_is_detected(read, encoding, mark, texts):
    assert read("a.txt", (mark + "\r\n".join(texts) + "\r\n").encode(encoding)).texts == texts


@pytest.mark.parametrize("ascii_lines", [0, 30_000])
def test_windows_1252_is_detected_however_late(read, ascii_lines):
    texts = ["plain words"] * ascii_lines + ["“Café” costs 5 €", "Größe", "«\xa0Été\xa0»…"]
    result = read("a.txt", "\n".join(texts).encode("cp1252"))
    assert result.texts == texts
    assert f"Windows-1252, since line {ascii_lines + 1} " in result.decisions


@pytest.mark.parametrize(
    ("content", "bad", "good"),
    [(b"caf\xc3\xa9\nok\ncaf\xe9 noir\n", 3, 1), (b"ok\ncaf\xe9 noir\ncaf\xc3\xa9\n", 2, 3)],
)
def test_mixed_encodings_are_refused(read, content, bad, good):
    with pytest.raises(InputError, match=f"a.txt, line {bad}: .*not UTF-8, though line {good} is"):
        read("a.txt", content)


def test_one_bad_byte_does_not_turn_a_utf8_line_into_windows_1252(read):
    with pytest.raises(InputError, match="line 1: it is neither"):
        read("a.txt", b"caf\xc3\xa9 \xff noir\n")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "привет"),
        ("gbk", "天气很好"),
        ("shift_jis", "テスト"),
        ("euc_kr", "안녕하세요"),
        ("mac_roman", "café"),
        ("cp850", "café"),
    ],
)
def test_other_encodings_must_be_named(read, encoding, text):
    content = f"ok\n{text}\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read("a.txt", content)
    assert read("a.txt", content, encoding=encoding).texts == ["ok", text]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [(b"a\nb\xe9\n", "utf-8"), (b"\xef\xbb\xbfa\nb\xe9\n", None), (b"\xff\xfea\0\n\0b", None)],
)
def test_a_bad_byte_is_reported_with_its_line(read, content, encoding):
    with pytest.raises(InputError, match="line 2: it is not valid utf-"):
        read("a.txt", content, encoding=encoding)


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", WIDE)
def test_a_given_width_needs_no_byte_order(read, encoding, mark):
    texts = SCRIPTS["western"]
    content = (mark + "\n".join(texts)).encode(encoding)
    result = read("a.txt", content, encoding=encoding[:6].upper())
    assert result.texts == texts
    assert (encoding.upper() in result.decisions) == (not mark)


@pytest.mark.parametrize("encoding", ["klingon", "hex", "utf-16", "idna"])
def test_an_unusable_encoding_is_refused(read, encoding):
    with pytest.raises(InputError, match="encoding"):
        read("a.txt", "words\n", encoding=encoding)


@pytest.mark.parametrize("text", ["one two\0", "one" + "\0" * 30, "café noir\0"])
def test_stray_nuls_are_not_taken_for_utf16(read, text):
    assert read("a.txt", f"{text}\n{text}\n").texts == [text, text]


def test_marks_of_joined_files_are_dropped(read):
    assert read("a.txt", "\ufeffa\n\ufeffb\n").texts == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"text\na\n"), "gzip"),
        (bz2.compress(b"text\na\n"), "bzip2"),
        (lzma.compress(b"text\na\n"), "xz"),
        (b"PK\x03\x04\x14\0", "spreadsheet"),
        (b"%PDF-1.7\n", "PDF"),
        (bytes(range(256)) * 4, "binary data"),
    ],
    ids=["gzip", "bzip2", "xz", "xlsx", "pdf", "binary"],
)
def test_what_is_not_text_is_named(read, content, cause):
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        read("a.csv", content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pbm", "P1\n2 1\n0 1\n"),
        ("a.PGM", "P2\r\n2 1\r\n255\r\n0 9\r\n"),
        ("a.ppm", "P6\n# Created by GIMP\n1 1\n255\nabc"),
        ("a.pnm", "P6 1 1 255 abc"),
    ],
)
def test_an_image_that_is_all_ascii_is_known_by_its_name(read, name, content):
    with pytest.raises(InputError, match=f"{name}: it is an image"):
        read(name, content)
    assert read("a.txt", content).texts == content.splitlines()
    assert read(name, "Plain words\n").texts == ["Plain words"]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 999])
def test_it_does_not_matter_where_reads_are_cut(read, monkeypatch, size):
    monkeypatch.setattr(decoding, "_RUN_BYTES", size)
    monkeypatch.setattr(decoding, "LONGEST", 8)  # characters, not bytes
    content = "é\r\n\r\n\ufeffb\r😀😀😀😀\n" + "c\r" * 20 + "d\x1a"
    result = read("a.txt", content)
    assert result.texts == ["é", "b", "😀😀😀😀", *"c" * 20, "d"]
    assert result.places == [1, *range(3, 26)]
    with pytest.raises(InputError, match="line 4: it is not UTF-8, though line 2 is"):
        read("a.txt", b"a\r\n\xc3\xa9\r\nb\r\n\xe9\r\n")
    assert read("a.txt", b"\xe9\nNO\xc9\x92s\n").texts == ["é", "NOÉ\u2019s"]


@pytest.mark.parametrize("size", [7, 999])
def test_an_endless_line_is_refused(read, monkeypatch, size):
    monkeypatch.setattr(decoding, "_RUN_BYTES", size)
    monkeypatch.setattr(decoding, "LONGEST", 100)
    with pytest.raises(InputError, match="line 2: the line reaches 100 characters"):
        read("a.txt", "a\n" + "b" * 500)


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "no such file"), ("", "a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause), open_source(tmp_path / name, ReadOptions()):
        pass


@pytest.mark.parametrize(
    "text", ["NESCAFÉ\u2019s menu", "UMEÅ\u2019s", "MALMÖ\u2019S", "SÓ…", "NESCAFÉ® Gold"]
)
@pytest.mark.parametrize("form", ["{}", "café\n{}", "{}\ncafé"])
def test_windows_1252_that_is_also_valid_utf8(read, form, text):
    content = form.format(text)
    result = read("a.txt", content.encode("cp1252"))
    assert result.texts == content.split("\n")
    assert "Read as Windows-1252" in result.decisions


@pytest.mark.parametrize(
    "text",
    ["ESPAÑA", "ACCIÓN", "ADIÓ", "ВДВ", "Д", "hɒt", "/ɔ/", "MANŒUVRE", "GATVĖ", "Są", "TΔS", "Kő"],
)
def test_utf8_that_is_also_valid_windows_1252(read, text):
    assert read("a.txt", text).texts == [text]


def test_a_line_that_could_be_either_is_named_or_follows_the_file(read):
    assert "UTF-8, though line 1 could be Windows-1252" in read("a.txt", "/ɔ/").decisions
    assert read("a.txt", "café\nIPAɒ").texts == ["café", "IPAɒ"]
    with pytest.raises(InputError, match="though line 2 is"):
        read("a.txt", b"caf\xe9\n" + "ESPAÑA".encode())


@pytest.mark.parametrize("end", ["\x1a", "\r\n\x1a"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "é"), ("a.csv", "id,text\n1,é"), ("a.jsonl", '{"text": "é"}')]
)
def test_a_trailing_ctrl_z_is_ignored(read, name, content, end):
    result = read(name, content + end)
    assert (result.texts, result.origin.blanks) == (["é"], 0)
