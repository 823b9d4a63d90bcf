"""Files that a crash or a concurrent reader must never find half written."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

log = logging.getLogger(__name__)

T = TypeVar("T")


def write_json(path: Path, value: object) -> None:
    """Replace the file in one step. No fsync: all these files describe what a reboot ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)))
    draft.replace(path)


def read_json(path: Path, shape: type[T]) -> T:
    """What `write_json` left, or `shape()` if there is nothing or it is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError:
        return shape()
    except (msgspec.DecodeError, UnicodeError) as error:
        log.warning("ignoring a damaged file=%s error=%s", path, error)
        return shape()
