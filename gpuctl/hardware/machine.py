"""A machine that does not have to exist: a preset, or a file that describes it."""

import codecs
import re
import uuid
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuctl.core.model.inventory import UNLIMITED, Card, Mig, Node
from gpuctl.errors import InputError
from gpuctl.hardware.matrix import Links, Matrix, cells, is_header, parse_matrix
from gpuctl.hardware.models import find_model, models_named
from gpuctl.hardware.presets import PRESETS
from gpuctl.text import counted, printable, quoted

MAX_CARDS = 64
_KUBELET_MAX_PODS = 110
_Positive = Annotated[int, Meta(gt=0, lt=2**24)]
_SETTING = re.compile(r"""["']?(?!Legend)[A-Za-z_]+["']?\s*:(\s|$)""")


class Machine(Struct, frozen=True, kw_only=True):
    """Cards without UUIDs, which belong to a node."""

    cards: tuple[Card, ...]
    links: Links = ()
    cpu_milli: int = UNLIMITED
    memory_bytes: int = UNLIMITED
    labels: dict[str, str] = {}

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
        )


class _Cards(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | int | None = None  # YAML reads `model: 4090` as a number
    count: Annotated[int, Meta(gt=0, le=MAX_CARDS)] | None = None
    memory_mib: _Positive | None = msgspec.field(default=None, name="memoryMiB")
    mig: bool | None = None


class _File(_Cards, forbid_unknown_fields=True, kw_only=True):
    cards: list[_Cards] = []
    cpus: _Positive | None = None
    host_memory_gib: _Positive | None = msgspec.field(default=None, name="hostMemoryGiB")
    labels: dict[str, str] = {}
    topology: str | None = None


def load_machine(spec: str) -> Machine:
    """The preset of that name, or else the machine file at that path."""
    if spec.casefold() in PRESETS:
        return _machine(PRESETS[spec.casefold()])
    try:
        raw = Path(spec).read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"{quoted(spec, 200)} is neither a preset nor a file; presets: {', '.join(PRESETS)}"
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the machine file {quoted(spec, 200)}: {error}") from error
    try:
        return _machine(_settings(raw))
    except InputError as error:
        raise InputError(f"{printable(spec)}: {error}") from error


def _uuid(node: str, index: int) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}.gpuctl.io')}"


def _settings(raw: bytes) -> Any:
    """YAML, once a pasted matrix is cut out of it: its tabs and escape codes are not YAML."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace").splitlines()
    pasted: list[str] = []
    inside = False
    for number, line in enumerate(lines):
        inside = is_header(line) or (inside and not _SETTING.match(line))
        prompt = cells(line)[-2:] == ["topo", "-m"]
        if inside or prompt or line.lstrip().startswith("```"):
            pasted.append(line)
            lines[number] = ""
    import yaml  # slow to load, and a preset does not need it

    try:
        settings = yaml.safe_load("\n".join(lines).replace("\xa0", " "))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"not valid YAML: {printable(' '.join(str(error).split()))}") from error
    if settings is not None and not isinstance(settings, dict):
        raise InputError(
            f"found {quoted(settings)}; write settings such as `model: T4` and `count: 4`, "
            "or paste the whole output of `nvidia-smi topo -m`"
        )
    matrix = {"topology": "\n".join(pasted)} if any(map(is_header, pasted)) else {}
    return {**(settings or {}), **matrix}


def _machine(settings: Any) -> Machine:
    try:
        file = msgspec.convert(settings, _File, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(field.encode_name for field in msgspec.structs.fields(_File))
        raise InputError(f"{printable(str(error))}; a machine file has the keys {keys}") from error
    matrix = parse_matrix(file.topology) if file.topology else Matrix((), ())
    count = file.count or len(matrix.links)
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
        labels=file.labels,
    )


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
