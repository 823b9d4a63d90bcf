"""A machine that does not have to exist: a preset, or a file that describes it."""

import os
import re
import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import UNLIMITED, Card, Mig, Node, Taint
from gpuctl.errors import InputError
from gpuctl.files.encoding import read_utf8
from gpuctl.hardware.matrix import Links, Matrix, cells, is_header, parse_matrix
from gpuctl.hardware.models import find_model, models_named
from gpuctl.hardware.presets import PRESETS
from gpuctl.text import counted, printable, quoted

MAX_CARDS = 64
MAX_FILE_BYTES = 2**20
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_KUBELET_MAX_PODS = 110
_Positive = Annotated[int, Meta(gt=0, lt=2**24)]
_Text = str | int | bool  # YAML reads `gpu: true` as no string
_SETTING = re.compile(r"""["']?(?!Legend)[A-Za-z_]+["']?\s*:(\s|$)""")


class Machine(Struct, frozen=True, kw_only=True):
    """A kind of node. Its cards have no UUIDs yet, since those belong to one node."""

    cards: tuple[Card, ...]
    links: Links = ()
    cpu_milli: int = UNLIMITED
    memory_bytes: int = UNLIMITED
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()

    def node(self, name: str) -> Node:
        """One such machine. Its UUIDs depend on `name` and the card's index alone."""
        return Node(
            name=name,
            cards=tuple(replace(card, uuid=_uuid(name, card.index)) for card in self.cards),
            links=self.links,
            cpu_milli=self.cpu_milli,
            memory_bytes=self.memory_bytes,
            max_pods=max(_KUBELET_MAX_PODS, sum(card.slots for card in self.cards)),
            labels={"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **self.labels},
            taints=self.taints,
        )


class _Cards(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | int | None = None  # YAML reads `model: 4090` as a number
    count: Annotated[int, Meta(gt=0, le=MAX_CARDS)] | None = None
    memory_mib: _Positive | None = msgspec.field(default=None, name="memoryMiB")
    mig: bool | None = None


class _Taint(Struct, forbid_unknown_fields=True):
    key: str
    value: _Text = ""
    effect: str = ""


class _File(_Cards, forbid_unknown_fields=True, kw_only=True):
    cards: list[_Cards] = []
    cpus: _Positive | None = None
    host_memory_gib: _Positive | None = msgspec.field(default=None, name="hostMemoryGiB")
    labels: dict[str, _Text] = {}
    taints: list[str | _Taint] = []
    topology: str | None = None


def load_machine(spec: str) -> Machine:
    """The preset of that name, or else the machine file at that path."""
    if spec.casefold() in PRESETS:
        return machine_from(PRESETS[spec.casefold()])
    if not os.path.lexists(spec):
        raise InputError(
            f"{quoted(spec, 200)} is neither a preset nor a file; presets: {', '.join(PRESETS)}"
        )
    text = read_utf8(spec, most_bytes=MAX_FILE_BYTES).decode()
    settings, pasted = _without_matrix(text)
    from gpuctl.files.yaml_values import yaml_value  # slow to load, and a preset does not need it

    value = yaml_value(settings.encode(), printable(spec))
    try:
        if value is not None and not isinstance(value, dict):
            raise InputError(
                f"found {quoted(value)}; write settings such as `model: T4` and `count: 4`, "
                "or paste the whole output of `nvidia-smi topo -m`"
            )
        return machine_from((value or {}) | ({"topology": pasted} if pasted else {}))
    except InputError as error:
        raise InputError(f"{printable(spec)}: {error}") from error


def _uuid(node: str, index: int) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}.gpuctl.io')}"


def _without_matrix(text: str) -> tuple[str, str]:
    """The YAML, and the pasted matrix that was cut out of it for its tabs and escape codes."""
    lines = text.splitlines()
    pasted: list[str] = []
    inside = False
    for number, line in enumerate(lines):
        inside = is_header(line) or (inside and not _SETTING.match(line))
        prompt = cells(line)[-2:] == ["topo", "-m"]
        if inside or prompt or line.lstrip().startswith("```"):
            pasted.append(line)
            lines[number] = ""
    matrix = "\n".join(pasted) if any(map(is_header, pasted)) else ""
    return "\n".join(lines).replace("\xa0", " "), matrix


def machine_from(settings: Any) -> Machine:
    """The machine that a file's parsed settings describe."""
    try:
        file = msgspec.convert(settings, _File, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(field.encode_name for field in msgspec.structs.fields(_File))
        raise InputError(f"{printable(str(error))}; a machine file has the keys {keys}") from error
    matrix = parse_matrix(file.topology) if file.topology else Matrix((), ())
    count = file.count or len(matrix.links)
    if sum(group.count or 1 for group in file.cards) > MAX_CARDS:
        raise InputError(f"it has more than the limit of {MAX_CARDS} cards; describe one machine")
    if file.cards:
        cards = [_card(group, file) for group in file.cards for _ in range(group.count or 1)]
    else:
        cards = [_card(file, file)] * count
    if not cards:
        raise InputError("it describes no card; give `model` and `count`, `cards` or `topology`")
    for source, stated in (("`count`", file.count), ("the topology", len(matrix.links))):
        if stated and stated != len(cards):
            raise InputError(
                f"{source} has {counted(stated, 'card')} but the file describes {len(cards)}; "
                "make them agree"
            )
    numa_nodes = matrix.numa_nodes or (None,) * len(cards)
    return Machine(
        cards=tuple(replace(c, index=i, numa_node=numa_nodes[i]) for i, c in enumerate(cards)),
        links=matrix.links,
        cpu_milli=file.cpus * 1000 if file.cpus else UNLIMITED,
        memory_bytes=file.host_memory_gib * 2**30 if file.host_memory_gib else UNLIMITED,
        labels={key: _text(value) for key, value in file.labels.items()},
        taints=tuple(map(_taint, file.taints)),
    )


def _text(value: _Text) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _taint(written: str | _Taint) -> Taint:
    """A taint as a Node has it, or as `kubectl taint` takes it: ``KEY[=VALUE]:EFFECT``."""
    if isinstance(written, str):
        pair, _, effect = written.partition(":")
        key, _, value = pair.partition("=")
        written = _Taint(key, value, effect)
    if not written.key or written.effect not in _EFFECTS:
        raise InputError(
            f"the taint {quoted(written.key)} has the effect {quoted(written.effect)}; "
            f"write KEY=VALUE:EFFECT with one of {', '.join(_EFFECTS)}"
        )
    return Taint(written.key, _text(written.value), written.effect)


def _card(own: _Cards, defaults: _Cards) -> Card:
    name = str(own.model or defaults.model or "")
    memory_mib = own.memory_mib or defaults.memory_mib
    model = find_model(name, memory_mib)
    if name and not model and not memory_mib:
        choices = " or ".join(each.name for each in models_named(name))
        problem = f"could be {choices}; name one" if choices else "is not known; check the name"
        raise InputError(f"model {quoted(name)} {problem}, or give its usable `memoryMiB`")
    mig = None
    if defaults.mig if own.mig is None else own.mig:
        if not model or not model.mig_profiles:
            raise InputError(
                f"no MIG profiles are known for model {quoted(name)}; "
                "drop `mig`, or use an A30, A100, H100, H200 or B200"
            )
        mig = Mig(model.mig_profiles)
    spelled_out = name.casefold().startswith(("nvidia ", "tesla "))
    return Card(
        uuid="",
        index=0,
        model=model.name if model and not spelled_out else name,
        memory_mib=memory_mib or (model.usable_mib if model else 0),
        reserved_mib=model.reserved_mib if model and not memory_mib else 0,
        mig=mig,
        enforcement="mig" if mig else "watchdog",
        inferred=not (model or memory_mib),
    )
