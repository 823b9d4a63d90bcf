"""The annotation that tells a successor, or a dump's reader, whose room is being made."""

import hashlib
from functools import lru_cache

import msgspec
from msgspec import Struct

from gpuctl.objects import names
from gpuctl.objects.pods import Pod


class Room(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What is made or kept for a workload. One of its pods carries it. Times are since 1970."""

    uid: str
    """That pod's, so that no copy and no new pod can have one."""
    at_s: int
    until_s: int
    nodes: tuple[str, ...] = ()
    is_kept: bool = False
    """It gets cards as they fall free, on whichever nodes are nearest to that."""
    is_firm: bool = False
    """The victims' replacements could otherwise have been ahead of it."""
    gave_way: tuple[str, ...] = ()
    """For each idle victim, the `digest` of its owner."""


@lru_cache(maxsize=4096)
def digest(namespace: str, owner: str) -> str:
    """Stands for an owner where another tenant can read it."""
    return hashlib.sha256(f"{namespace}/{owner}".encode()).hexdigest()[:12]


def encode_room(room: Room) -> str:
    return msgspec.json.encode(room).decode()


def read_room(pod: Pod) -> Room | None:
    if not (written := pod.metadata.annotations.get(names.ROOM)):
        return None
    try:
        room = msgspec.json.decode(written, type=Room)
    except msgspec.DecodeError:
        return None
    return room if room.uid == pod.uid else None
