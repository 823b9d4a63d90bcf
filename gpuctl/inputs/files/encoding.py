"""Files as people save them: compressed or not, in any of the usual encodings."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpuctl.errors import InputError

MAX_BYTES = 2**30
STDIN = "-"

_CHUNK_BYTES = 2**24
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def files_in(folder: Path) -> Iterator[Path]:
    """Everything below it that is not hidden, in order of name."""
    try:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for child in children:
        if child.is_file():
            yield child
        elif child.is_dir() and not child.is_symlink():
            yield from files_in(child)


def label_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def read_utf8(path: str) -> bytes:
    """A file's text, as UTF-8 with no byte order mark."""
    label = label_of(path)
    try:
        if path == STDIN:
            raw = _bounded(sys.stdin.buffer, label)
        else:
            with Path(path).open("rb") as stream:
                raw = _bounded(stream, label)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}; check the name") from error
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = _bounded(gzip.GzipFile(fileobj=io.BytesIO(raw)), label)
        except (EOFError, OSError, zlib.error) as error:
            raise InputError(
                f"{label}: the gzip data is cut off or damaged; copy it again"
            ) from error
    text = _recoded(raw, label)
    if not text or text.isspace():
        raise InputError(f"{label} is empty; check that the command that wrote it succeeded")
    return text


def _bounded(stream: IO[bytes] | gzip.GzipFile, label: str) -> bytes:
    gathered = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        gathered.write(chunk)
        if gathered.tell() > MAX_BYTES:
            raise InputError(
                f"{label} holds more than the limit of {MAX_BYTES >> 30} GiB; "
                "save each namespace to a file of its own"
            )
    return gathered.getvalue()


def _recoded(raw: bytes, label: str) -> bytes:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is None and len(raw) > 1 and (raw[0] == 0) != (raw[1] == 0):
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    if encoding is None and raw.isascii():
        return raw
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        if encoding is None and b"\0" not in raw and _is_csv(raw):  # a spreadsheet's code page
            return raw.decode("cp1252", errors="replace").encode()
        raise InputError(
            f"{label}, line {line}: this is not {(encoding or 'utf-8').upper()} text; "
            "save the file again as UTF-8"
        ) from error
    # Files that were joined with `cat` have a mark at the start of each part.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").encode()


def _is_csv(raw: bytes) -> bool:
    head = raw[:4096].splitlines()[0]
    return (b"," in head or b";" in head or b"\t" in head) and not set(head) & set(b"{[:#")
