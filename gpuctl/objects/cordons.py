"""The marks by which an operator keeps cards out of service: one on a node, and one on each card.

`spec.disabledDevices` lists every card that either mark keeps out, so a reader needs only that.
`spec.nodeCordon.devices` says which of those have no mark of their own.
"""

import contextlib
import json
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from gpuctl.objects import names
from gpuctl.objects.meta import Json, Loose, Object, Wire, typed


class _NodeCordon(Wire):
    reason: str = ""
    devices: tuple[str, ...] = ()


class _Spec(Wire):
    disabled_devices: tuple[str, ...] = ()
    node_cordon: _NodeCordon | None = None
    cleared_faults: dict[str, str] = {}


class Cordons(Struct):
    """What the operator has decided about one node's cards."""

    node: str | None = None
    """Why the whole node is cordoned, which may be blank. None if it is not."""
    cards: dict[str, str] = {}
    """The same by UUID, for the cards that were cordoned singly."""
    cleared_faults: dict[str, str] = {}
    """By UUID, the time of a fatal fault that the agent is to forget."""

    def covers(self, uuid: str) -> bool:
        return self.node is not None or uuid in self.cards

    def reason(self, uuid: str) -> str:
        return self.cards.get(uuid) or self.node or ""


def read_cordons(gpunode: Loose) -> Cordons:
    """Raises `InputError` if the spec cannot be meant."""
    spec = typed(gpunode.spec, _Spec, f"GpuNode {gpunode.metadata.name}, spec")
    whole, reasons = spec.node_cordon, _reasons(gpunode, names.CORDON_REASONS)
    single = (uuid for uuid in spec.disabled_devices if not whole or uuid not in whole.devices)
    return Cordons(
        whole.reason if whole else None,
        {uuid: reasons.get(uuid, "") for uuid in single},
        spec.cleared_faults,
    )


def encode_cordons(cordons: Cordons, uuids: Iterable[str]) -> Json:
    """A merge patch for the GpuNode of a node that has these cards."""
    disabled = sorted(filter(cordons.covers, {*uuids, *cordons.cards}))
    reasons = {uuid: cordons.reason(uuid) for uuid in disabled if cordons.reason(uuid)}
    spec: Json = {"disabledDevices": disabled, "nodeCordon": None}
    if cordons.node is not None:
        unmarked = [uuid for uuid in disabled if uuid not in cordons.cards]
        spec["nodeCordon"] = {"reason": cordons.node, "devices": unmarked}
    if cordons.cleared_faults:
        spec["clearedFaults"] = cordons.cleared_faults
    annotations = {names.CORDON_REASONS: json.dumps(reasons) if reasons else None}
    return {"metadata": {"annotations": annotations}, "spec": spec}


def kept_cordons(node: Object) -> Cordons:
    """Those that `gpuctl node release` has left on a Node, for its next GpuNode."""
    return Cordons(cards=_reasons(node, names.CORDONED_CARDS))


def _reasons(holder: Object, annotation: str) -> dict[str, str]:
    """By UUID. A damaged annotation is only a lost remark."""
    with contextlib.suppress(msgspec.DecodeError, KeyError):
        return msgspec.json.decode(holder.metadata.annotations[annotation], type=dict[str, str])
    return {}
