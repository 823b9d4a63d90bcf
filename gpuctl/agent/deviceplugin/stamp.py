"""What the agent writes into a reply, to recognise it later in the kubelet's checkpoint.

The stamp is the agent's only memory of a hand-off, so later releases must go on reading it.
"""

import msgspec
from msgspec import Struct, field

from gpuctl.agent.deviceplugin.checkpoint import Entry, Key
from gpuctl.agent.deviceplugin.deviceplugin_pb2 import Reply
from gpuctl.objects import names
from gpuctl.objects.gpupods import HeldDevice

_ANNOTATION = f"{names.PREFIX}handoff"


class Stamp(Struct, frozen=True, omit_defaults=True):
    """Whom a reply was meant for, and what it gives them."""

    pod_uid: str = field(default="", name="podUID")
    container: str = ""
    devices: tuple[HeldDevice, ...] = ()
    refusal: str = ""
    """Why the reply has no cards."""


def stamp(reply: Reply, value: Stamp) -> Reply:
    reply.annotations[_ANNOTATION] = msgspec.json.encode(value).decode()
    return reply


def read_stamp(key: Key, entry: Entry) -> Stamp:
    """The entry's stamp. It has a `refusal` unless it was meant for the container that has it."""
    try:
        found = msgspec.json.decode(entry.reply.annotations.get(_ANNOTATION, ""), type=Stamp)
    except msgspec.DecodeError:
        return Stamp(refusal="the kubelet holds a reply that is not gpuctl's")
    if not found.refusal and (found.pod_uid, found.container) != key:
        return Stamp(refusal="it was handed the cards of another container")
    return found
