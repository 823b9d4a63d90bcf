"""From a file to its text: compressed or not, in any of the usual encodings, and bounded."""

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

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_CHUNK_BYTES = 2**24


def files_in(folder: Path) -> Iterator[Path]:
    """Every file below a folder that is not hidden, in order of name."""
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
    """What messages call the file."""
    return "standard input" if path == STDIN else path


def read_utf8(path: str, *, most_bytes: int | None = None) -> bytes:
    """A file's text, as UTF-8 with no byte order mark. The limit also applies after unpacking."""
    label, most_bytes = label_of(path), most_bytes or MAX_BYTES
    try:
        if path == STDIN:
            raw = _bounded(sys.stdin.buffer, label, most_bytes)
        else:
            with Path(path).open("rb") as stream:
                raw = _bounded(stream, label, most_bytes)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}; check the name") from error
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = _bounded(gzip.GzipFile(fileobj=io.BytesIO(raw)), label, most_bytes)
        except (EOFError, OSError, zlib.error) as error:
            raise InputError(
                f"{label}: the gzip data is cut off or damaged; copy it again"
            ) from error
    return _recoded(raw, label)


def read_filled(path: str) -> bytes:
    """As `read_utf8`, for a file that a command wrote, where an empty one means that it failed."""
    text = read_utf8(path)
    if not text or text.isspace():
        raise InputError(
            f"{label_of(path)} is empty; check that the command that wrote it succeeded"
        )
    return text


def _bounded(stream: IO[bytes] | gzip.GzipFile, label: str, most_bytes: int) -> bytes:
    gathered = io.BytesIO()
    while chunk := stream.read(min(_CHUNK_BYTES, most_bytes + 1)):
        gathered.write(chunk)
        if gathered.tell() > most_bytes:
            limit, fix = f"{most_bytes >> 20} MiB", "check that it is the right file"
            if most_bytes == MAX_BYTES:
                limit, fix = f"{MAX_BYTES >> 30} GiB", "save each namespace to a file of its own"
            raise InputError(f"{label} is larger than the limit of {limit}; {fix}")
    return gathered.getvalue()


def _recoded(raw: bytes, label: str) -> bytes:
    from charset_normalizer import from_bytes  # slow to load, and `--help` does not need it

    # Every byte must decode, but only the first few are judged by their looks, which mislead in a
    # table or a dump. A `charset=` in some annotation is no declaration.
    match = from_bytes(
        raw, steps=1, chunk_size=8, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"{label} is not text; save the file again as UTF-8")
    # Files that were joined with `cat` have a mark at the start of each part, and some exports
    # pad their text with NULs.
    return str(match).replace("\ufeff", "").replace("\0", "").encode()
