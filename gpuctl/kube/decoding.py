"""Reading Kubernetes' JSON so that one odd object cannot spoil the list or the stream around it.

The API server stores JSON nested up to 10,000 deep, in `managedFields` or in a custom resource's
unknown fields. msgspec recurses even through what it skips, and gives up at about 1,000.
"""

import logging
import re
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from gpuctl.errors import InputError
from gpuctl.objects.meta import Json, Metadata, typed
from gpuctl.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

_KEPT_DEPTH = 64  # the deepest field that gpuctl reads is about 15 levels down, in a list
_FAILURES = (msgspec.DecodeError, RecursionError, UnicodeError)
_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F]\w\w))"
)


class Unreadable(Struct, frozen=True):
    """What is known of an object that had to be skipped. A part that is not known is empty."""

    metadata: Metadata
    """At least its namespace, name, UID and resourceVersion."""
    node_name: str
    problem: str

    @property
    def name(self) -> str:
        """``namespace/name``, or the name alone, safe to print."""
        parts = filter(None, (self.metadata.namespace, self.metadata.name))
        return printable("/".join(parts)) or "an object with no name"


Skipped = Callable[[Unreadable], object]


class ListMeta(Struct, rename="camel"):
    """Where a page stands in its collection."""

    resource_version: str = ""
    token: str = field(default="", name="continue")


class Page(Struct, Generic[T]):
    """One reply to a list call."""

    metadata: ListMeta
    items: list[T] | None = None


def log_skipped(item: Unreadable) -> None:
    log.warning("skipped an unreadable object name=%s error=%s", item.name, item.problem)


def decode(body: bytes | Raw, kind: type[T]) -> T:
    """One JSON value as `kind`, however deep it is. Raises `InputError` if it is something else.

    Only a value that cannot be read as it is loses what lies deeper than 64 levels.
    """
    try:
        return msgspec.json.decode(body, type=kind)
    except _FAILURES:
        return _decode_shallow(shallow(body), kind)


def decode_page(body: bytes, kind: type[T], skipped: Skipped = log_skipped) -> Page[T]:
    """A list without the items that are not a `kind`, each of which is passed to `skipped`.

    Raises `InputError` if the body is no list at all.
    """
    try:
        return msgspec.json.decode(body, type=Page[kind])  # type: ignore[valid-type]
    except _FAILURES:
        page = _decode_shallow(shallow(body), Page[Raw])
    items = []
    for raw in page.items or ():
        try:
            items.append(_decode_shallow(raw, kind))
        except InputError as error:
            skipped(identify(raw, str(error)))
    return Page(page.metadata, items)


def identify(body: bytes | Raw, problem: str) -> Unreadable:
    """Salvage the names and annotations of an object that could not be read."""
    fields = _members(body)
    metadata, spec = (_members(fields.get(key, b"")) for key in ("metadata", "spec"))
    annotations = _members(metadata.get("annotations", b""))  # a pod's record is among them
    names = Metadata(
        annotations={key: _text(annotations, key) for key in annotations},
        name=_text(metadata, "name"),
        namespace=_text(metadata, "namespace"),
        uid=_text(metadata, "uid"),
        resource_version=_text(metadata, "resourceVersion"),
    )
    return Unreadable(names, _text(spec, "nodeName"), problem)


def shallow(body: bytes | Raw) -> bytes:
    """The same JSON with null for each value below 64 levels, and with bad text made U+FFFD.

    Go reads broken UTF-8 and half a surrogate pair that way, where msgspec refuses the document.
    """
    import numpy as np  # slow to import, and most processes never get here

    text = bytes(body).decode(errors="replace").encode()
    text = _ESCAPE.sub(lambda match: rb"\ufffd" if match["lone"] else match[0], text)
    unescaped = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    step_of = np.zeros(256, np.int8)
    step_of[list(b"[{")], step_of[list(b"]}")] = 1, -1
    steps = step_of[unescaped]
    steps[np.logical_xor.accumulate(unescaped == ord('"'))] = 0  # brackets inside strings
    places = np.flatnonzero(steps)
    steps = steps[places]
    depths = np.cumsum(steps, dtype=np.int32)
    cuts = places[(steps > 0) & (depths == _KEPT_DEPTH + 1)].tolist()
    resumes = (places[(steps < 0) & (depths == _KEPT_DEPTH)] + 1).tolist()
    kept = zip([0, *resumes], [*cuts, len(text)], strict=False)  # a truncated body stays invalid
    return b"null".join(text[start:end] for start, end in kept)


def _decode_shallow(body: bytes | Raw, kind: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.ValidationError:  # Go writes null for an empty list that is required
            return typed(msgspec.json.decode(body, type=Json), kind, "its JSON")
    except msgspec.DecodeError as error:
        raise InputError(str(error)) from error


def _members(body: bytes | Raw) -> dict[str, Raw]:
    try:
        return msgspec.json.decode(body, type=dict[str, Raw])
    except _FAILURES:
        return {}


def _text(members: dict[str, Raw], key: str) -> str:
    try:
        return msgspec.json.decode(members.get(key, b""), type=str)
    except _FAILURES:
        return ""
