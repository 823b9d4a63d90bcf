"""The setting `pools`: node pools that an autoscaler can grow."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from gpuctl.core.model.constraints import Toleration
from gpuctl.core.model.inventory import Node
from gpuctl.errors import InputError
from gpuctl.hardware.machine import Machine, machine_from
from gpuctl.hardware.presets import PRESETS
from gpuctl.objects.meta import Json
from gpuctl.text import quoted

MAX_POOLS = 100
MAX_NODES = 5000
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?")
_EFFECTS = ("", "NoSchedule", "PreferNoSchedule", "NoExecute")


class Pool(Struct, frozen=True, eq=False):
    """Nodes of one kind, which an autoscaler makes for a pod that selects them."""

    name: str
    selector: dict[str, str]
    tolerations: tuple[Toleration, ...]
    machine: Machine
    max_nodes: int

    def has(self, node: Node) -> bool:
        return self.selector.items() <= node.labels.items()


class _Toleration(Struct, forbid_unknown_fields=True):
    key: str = ""
    operator: str = "Equal"
    value: str | bool | int = ""
    effect: str = ""


class _Written(Struct, forbid_unknown_fields=True, rename="camel"):
    name: str
    node_selector: dict[str, str | bool | int]
    machine: str | Json
    max_nodes: int
    tolerations: tuple[_Toleration, ...] = ()


def read_pools(written: Sequence[Json]) -> tuple[Pool, ...]:
    """In order of preference. Raises `InputError` with the pool and the fix."""
    if len(written) > MAX_POOLS:
        raise InputError(f"pools has {len(written)} entries; keep it within {MAX_POOLS}")
    pools: list[Pool] = []
    for number, each in enumerate(written):
        try:
            pool = _pool(each)
            for other in pools:
                _require_distinct(pool, other)
        except InputError as error:
            raise InputError(f"pool {quoted(each.get('name', number + 1))}: {error}") from error
        pools.append(pool)
    return tuple(pools)


def _pool(raw: Json) -> Pool:
    try:
        written = msgspec.convert(raw, _Written)
    except msgspec.ValidationError as error:
        keys = "name, nodeSelector, machine and maxNodes, and may have tolerations"
        raise InputError(f"{str(error).replace('`$.', '`')}; a pool has {keys}") from error
    if not _NAME.fullmatch(written.name):
        raise InputError("write a name of at most 40 small letters, digits and hyphens")
    if not written.node_selector:
        raise InputError("its nodeSelector is empty; give a label that only its nodes have")
    if not 0 <= written.max_nodes <= MAX_NODES:
        raise InputError(f"maxNodes is {written.max_nodes}; write a number from 0 to {MAX_NODES}")
    selector = {key: _text(value) for key, value in written.node_selector.items()}
    machine = _machine(written.machine)
    for key in selector.keys() & machine.labels.keys():
        if selector[key] != machine.labels[key]:
            raise InputError(
                f"its nodeSelector has {key}={selector[key]}, but its machine has "
                f"{quoted(machine.labels[key])}; make them agree"
            )
    tolerations = tuple(map(_toleration, written.tolerations))
    return Pool(written.name, selector, tolerations, machine, written.max_nodes)


def _machine(written: str | Json) -> Machine:
    if isinstance(written, str) and written.casefold() not in PRESETS:
        raise InputError(
            f"the machine {quoted(written)} is not known; use one of {', '.join(PRESETS)}, or "
            "describe it, as in {model: T4, count: 4, cpus: 48, hostMemoryGiB: 192}"
        )
    return machine_from(PRESETS[written.casefold()] if isinstance(written, str) else written)


def _toleration(written: _Toleration) -> Toleration:
    if written.operator not in ("Equal", "Exists") or written.effect not in _EFFECTS:
        raise InputError(
            f"a toleration has the operator {quoted(written.operator)} and the effect "
            f"{quoted(written.effect)}; write Equal or Exists, and one of {', '.join(_EFFECTS[1:])}"
        )
    return Toleration(written.key, written.operator, _text(written.value), written.effect)


def _require_distinct(pool: Pool, other: Pool) -> None:
    if pool.name == other.name:
        raise InputError("another pool has that name; rename one")
    if pool.selector == other.selector:
        raise InputError(
            f"it has the nodeSelector of {other.name}; add a label that tells them apart"
        )


def _text(value: Any) -> str:
    """YAML reads `true` and `4` as no strings."""
    return str(value).lower() if isinstance(value, bool) else str(value)
