"""Bytes to lines, in an encoding that is given, declared by a mark, or worked out."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from crosslane.errors import InputError
from crosslane.jobs.reading.source import Origin
from crosslane.jobs.reading.stream import Stream

LONGEST = 1 << 26  # characters in a line or a field; it bounds the memory that a bad file takes
_RUN_BYTES = 1 << 16  # of a read. Each gives up the GIL, and may wait long to get it back.

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARK = "\ufeff"

# A bad byte decodes to a lone surrogate, so that it is found in its line, not in a read-ahead.
_FLAG_BAD_BYTES = "crosslane.flag"
codecs.register_error(_FLAG_BAD_BYTES, lambda error: ("\udcff", error.end))

_CONTROLS = "\x01-\x08\x0e-\x19\x1c-\x1f"
_NOT_WESTERN = re.compile(
    f"[\0{_CONTROLS}\ufffd]"  # binary data, or a byte that Windows-1252 leaves undefined
    "|[^\0-\x7f\xa0«»“”\u2018\u2019…\u2013—•·]{4}"  # a word in another alphabet
    "|ƒ.ƒ"  # Shift JIS
    "|[a-z][\u201aƒ„\u02c6ŠŒŽŸ]"  # an accent in a DOS or Mac code page
)
_SURELY_UTF8 = re.compile("[À-ÿ\u2010-\u2026]")  # Windows-1252 text does not form these by chance

# In Windows-1252, an accented capital and a closing mark can be valid UTF-8: C9 92 is both E-acute
# with an apostrophe, and an IPA vowel. C2 and C3 are left out: they start UTF-8's Western letters.
_CAPITAL_AND_MARK = re.compile(
    rb"(?<![a-z\x80-\xff])[\xc4-\xd6\xd8-\xde]"
    rb"(?:\x92(?![A-Za-z]{2})|[\x91\x93\x94\x99\xa0\xae\xbb](?![A-Za-z])|[\x85\x96\x97])"
)
# Of those, the ones that as UTF-8 would put a foreign letter at the end of a word in capitals.
_ENDS_CAPITALS = re.compile(
    rb"(?<=[A-Z]{2})(?:[\xc6-\xcf].|[\xc4\xc5]\x92(?=s))|(?<=[A-Z])[\xd0-\xde]."
)


def read_lines(stream: Stream, encoding: str | None, origin: Origin) -> Iterator[str]:
    """Lines with their ends, which may be LF, CRLF or CR."""
    encoding = _choose_encoding(stream.head, encoding, origin)
    try:
        is_utf8 = encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
        if not is_utf8:
            text = io.TextIOWrapper(io.BufferedReader(stream), encoding, _FLAG_BAD_BYTES, "")
    except LookupError:
        raise InputError(
            f"unknown encoding {encoding!r}; use a name such as utf-8, cp1251 or shift_jis"
        ) from None
    guess = _Utf8OrWindows(origin)

    def checked(lines: Iterable[str], first: int) -> Iterator[str]:
        for number, line in enumerate(lines, first):
            if len(line) >= LONGEST:
                raise origin.error(number, f"the line reaches {LONGEST:,} characters; split it")
            line = line.rstrip("\x1a")  # DOS ends a file with Ctrl-Z; other lines have a line end
            if not line.isascii():
                if encoding is None:
                    line = guess.settle(line, number)
                elif not _is_sound(line):
                    cause = f"it is not valid {encoding}; mend it, or give the right --encoding"
                    _let_through(number, cause, origin, is_safe=is_utf8)
                line = line.removeprefix(_MARK)  # files joined with cat have one each
            if line:
                yield line

    if not is_utf8:
        try:
            yield from checked(iter(partial(text.readline, LONGEST), ""), 1)
        except UnicodeError as error:
            raise origin.error(None, f"it is not {encoding} ({error}); check --encoding") from error
        return
    first = 1
    for run in _runs_of_lines(stream):
        raw = run.splitlines(keepends=True) if b"\r" in run else io.BytesIO(run).readlines()
        is_known = encoding is not None or guess.is_surely_utf8 or run.isascii()
        if is_known and len(run) < LONGEST and (lines := _if_ordinary(raw)):
            yield from lines
        else:
            yield from checked([line.decode(errors="surrogateescape") for line in raw], first)
        first += len(raw)


def _runs_of_lines(stream: Stream) -> Iterator[bytes]:
    """Whole lines, but for the last, which may have no end or be the start of one too long."""
    held = bytearray()
    while len(held) < 4 * LONGEST and (data := stream.read(_RUN_BYTES)):
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # an LF may follow a last CR
        if end or held.endswith(b"\r"):
            yield b"".join([held, data[:end]])
            held.clear()
        held += data[end:]
    if held:
        yield bytes(held)


def _if_ordinary(raw: list[bytes]) -> list[str] | None:
    """The lines, if each is UTF-8 and has its end. They then need no check of their own."""
    if raw[-1].endswith((b"\n", b"\r")):
        with suppress(UnicodeDecodeError):
            return [line.decode().removeprefix(_MARK) for line in raw]
    return None


def _let_through(number: int, cause: str, origin: Origin, is_safe: bool) -> None:
    """For the reader to reject. Only in UTF-8 can a bad byte not swallow a quote or a line end."""
    if not (origin.rejecting and is_safe):
        raise origin.error(number, cause)
    origin.undecodable[number] = cause


class _Utf8OrWindows:
    """The first line beyond ASCII decides, however late it comes, and the rest must agree."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._is_utf8 = True
        self._decided_at = 0

    @property
    def is_surely_utf8(self) -> bool:
        return self._is_utf8 and self._decided_at > 0

    def settle(self, line: str, number: int) -> str:
        is_utf8 = _is_sound(line)
        if is_utf8 and self.is_surely_utf8:
            return line
        data = line.encode("utf-8", "surrogateescape")
        is_either = is_utf8 and _CAPITAL_AND_MARK.sub(b"", data).isascii()
        if is_either:
            is_utf8 = not self._decided_at and not _ENDS_CAPITALS.sub(b"", data).isascii()
        if not self._decided_at:
            self._decide(is_utf8, is_either, number)
        if is_utf8 != self._is_utf8:
            good, bad = (number, self._decided_at) if is_utf8 else (self._decided_at, number)
            cause = f"it is not UTF-8, though line {good} is; mend it, or give the --encoding"
            _let_through(bad, cause, self._origin, is_safe=self._is_utf8)
            return line
        if is_utf8:
            return line
        western = data.decode("cp1252", "replace")
        if _NOT_WESTERN.search(western) or _SURELY_UTF8.search(line):
            raise self._origin.error(
                number,
                "it is neither UTF-8 nor Windows-1252 text; save it as UTF-8, "
                "or give its --encoding (such as cp1251, shift_jis or gbk)",
            )
        return western

    def _decide(self, is_utf8: bool, is_either: bool, number: int) -> None:
        self._is_utf8, self._decided_at = is_utf8, number
        chosen, other = ("UTF-8", "Windows-1252") if is_utf8 else ("Windows-1252", "UTF-8")
        if is_either:
            self._origin.decisions.append(
                f"Read as {chosen}, though line {number} could be {other}; see --encoding."
            )
        elif not is_utf8:
            self._origin.decisions.append(
                f"Read as {chosen}, since line {number} is not {other}; see --encoding."
            )


def _is_sound(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def _choose_encoding(head: bytes, given: str | None, origin: Origin) -> str | None:
    if given is not None:
        return _with_byte_order(head, given, origin)
    for encoding in ("utf-8", *_WIDE):
        if head.startswith(_MARK.encode(encoding)):
            return encoding
    if b"\0" not in head or _is_narrow_text(head):
        return None
    if wide := _likeliest(head, _WIDE, origin):
        return wide
    if re.search(f"[{_CONTROLS}]".encode(), head):
        raise origin.error(None, "it holds binary data; if it is text, give its --encoding")
    return None


def _with_byte_order(head: bytes, given: str, origin: Origin) -> str:
    """Python reads plain "utf-16" and "utf-32" only after a mark."""
    try:
        name = codecs.lookup(given).name
    except LookupError:
        return given
    orders = [encoding for encoding in _WIDE if encoding in (f"{name}-le", f"{name}-be")]
    if not orders or head.startswith(tuple(map(_MARK.encode, orders))):
        return given
    return _likeliest(head, orders, origin) or given


def _likeliest(head: bytes, encodings: Iterable[str], origin: Origin) -> str | None:
    scores = {encoding: _ascii_share(head, encoding) for encoding in encodings}
    best = max(scores, key=scores.__getitem__)
    if scores[best] <= 0:
        return None
    origin.decisions.append(f"Read as {best.upper()}; see --encoding.")
    return best


def _is_narrow_text(head: bytes) -> bool:
    """Whether this is UTF-8 or Windows-1252 with a stray NUL here and there."""
    if head.count(0) > 0.3 * len(head) or re.search(f"[{_CONTROLS}]|\r\0\n".encode(), head):
        return False
    text = head[:-3].decode(errors="replace")  # the head may end inside a character
    return "\ufffd" not in text or len(re.findall("[a-z ]", text)) > 0.5 * len(text)


def _ascii_share(head: bytes, encoding: str) -> float:
    """Every script has ASCII line ends; the wrong width or byte order gives NULs or ideographs."""
    with suppress(UnicodeDecodeError):
        text = codecs.getincrementaldecoder(encoding)().decode(head)
        if text and "\0\0" not in text:
            return (len(text.encode("ascii", "ignore")) - 2 * text.count("\0")) / len(text)
    return 0.0
