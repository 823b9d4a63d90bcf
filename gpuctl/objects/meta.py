"""What all Kubernetes objects share, and how JSON becomes typed values."""

import functools
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from gpuctl.errors import InputError

Json = dict[str, Any]
T = TypeVar("T")


class Wire(Struct, rename="camel", omit_defaults=True, gc=False):
    """Part of an API object. Only the fields that gpuctl reads are declared."""


class Owner(Wire):
    """An entry of `ownerReferences`."""

    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    api_version: str = ""


class Metadata(Wire):
    """An object's `metadata`."""

    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    finalizers: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    @property
    def stored(self) -> bool:
        """Whether the object comes from a cluster, and is not a manifest that someone wrote."""
        return bool(self.uid or self.resource_version)


class Condition(Wire):
    """An entry of `status.conditions`."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class Object(Wire):
    """Any API object."""

    metadata: Metadata = msgspec.field(default_factory=Metadata)


class Loose(Object):
    """An object whose body is read later, so that a bad one cannot break a list or a watch."""

    spec: Json = msgspec.field(default_factory=dict)
    status: Json = msgspec.field(default_factory=dict)


def typed(raw: object, kind: type[T], what: str) -> T:
    """Check parsed JSON or YAML against a type. As in Kubernetes, a null is an absent field."""
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError:
        try:
            return msgspec.convert(without_nulls(raw), kind)
        except msgspec.ValidationError as error:
            detail = str(error).replace("`$.", "`")
            raise InputError(f"{what}: {detail}; correct that field") from error


def without_nulls(raw: object, levels: int = 40) -> object:
    """A copy with no null fields. No type has so many levels, so what lies below is left alone."""
    if levels and isinstance(raw, dict):
        return {k: without_nulls(v, levels - 1) for k, v in raw.items() if v is not None}
    if levels and isinstance(raw, list):
        return [without_nulls(value, levels - 1) for value in raw]
    return raw


def micro_time(moment: datetime | None = None) -> str:
    """RFC 3339 with exactly six fractional digits, as Leases demand. The default is now."""
    written = (moment or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="microseconds")
    return written.replace("+00:00", "Z")


def second_time(moment: datetime | None = None) -> str:
    """RFC 3339 without a fraction, as events and conditions have it. The default is now."""
    return (moment or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@functools.lru_cache(maxsize=1024)
def epoch_s(timestamp: str | None) -> float | None:
    """An RFC 3339 time in seconds since 1970. None if there is none, or it is not one."""
    try:
        moment = datetime.fromisoformat(timestamp or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
