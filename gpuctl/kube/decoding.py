"""Reading Kubernetes' JSON so that one odd object cannot spoil the list or the stream around it."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from gpuctl.errors import InputError
from gpuctl.files.json_text import shallow as shallow
from gpuctl.objects.meta import Metadata, without_nulls
from gpuctl.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

_FAILURES = (msgspec.DecodeError, RecursionError, UnicodeError)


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
    """One JSON value as `kind`, as Go reads it. Raises `InputError` if it is something else.

    A value that msgspec refuses as it is loses what lies too deep, and its nulls, which Go writes
    for an empty list that is required.
    """
    try:
        return msgspec.json.decode(body, type=kind)
    except _FAILURES:
        try:
            plain = without_nulls(msgspec.json.decode(shallow(body)))
            return msgspec.json.decode(msgspec.json.encode(plain), type=kind)
        except msgspec.DecodeError as error:
            raise InputError(str(error).replace("`$.", "`")) from error


def decode_page(body: bytes, kind: type[T], skipped: Skipped = log_skipped) -> Page[T]:
    """A list without the items that are not a `kind`, each of which is passed to `skipped`.

    Raises `InputError` if the body is no list at all.
    """
    page, items = decode(body, Page[Raw]), []
    for raw in page.items or ():
        try:
            items.append(decode(raw, kind))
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
