"""KFD's text files, from the kernel or as someone saved them."""

import codecs
import gzip
import zlib
from pathlib import Path

from crosslane.errors import InputError

MOST_BYTES = 2**28  # a compute queue on eight XCCs takes 44 kB of mqds


def read_text(path: Path) -> str:
    """Raises PermissionError and FileNotFoundError, whose way out depends on the file."""
    try:
        with path.open("rb") as file:
            packed = file.peek(1).startswith(b"\x1f")
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(MOST_BYTES + 1)
    except (PermissionError, FileNotFoundError):
        raise
    except EOFError:
        raise InputError(f"{path} is cut off inside its gzip stream; copy it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is cut off, or is not gzip ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} holds over {MOST_BYTES >> 20} MiB, so it is not one of KFD's")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `ssh ... >`
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
