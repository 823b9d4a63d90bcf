"""Reading the output of ``nvidia-smi topo -m``, as people paste it."""

import re

from msgspec import Struct

from gpuctl.errors import InputError
from gpuctl.text import counted, quoted

Links = tuple[tuple[str, ...], ...]

# The header is underlined even in a file, and a paste often keeps the code but loses its ESC.
_STYLE = re.compile(r"(?:\x1b|\\e|\\x1b|\\033|\^\[|\ufffd|\u241b)?\[\d{1,2}(?:;\d{1,2})*m")
_GPU = re.compile(r"GPU\d+")
_NVLINK = re.compile(r"NV([1-9]\d{0,2})")
_CPU_LIST = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*")
_PCIE_LEVELS = ("SYS", "NODE", "PHB", "PXB", "PIX")  # farthest first


class Matrix(Struct, frozen=True):
    links: Links
    numa_nodes: tuple[int | None, ...]


def weaker(one: str, other: str) -> str:
    """The slower of two links."""

    def rank(link: str) -> int:
        nvlink = _NVLINK.fullmatch(link)
        return len(_PCIE_LEVELS) + int(nvlink[1]) if nvlink else _PCIE_LEVELS.index(link)

    return min(one, other, key=rank)


def cells(line: str) -> list[str]:
    return _STYLE.sub("", line).split()


def is_header(line: str) -> bool:
    first, second, *_ = [*cells(line), "", ""]
    return first == "GPU0" and second != "X"


def parse_matrix(text: str) -> Matrix:
    """The GPU rows and columns. Links that differ by direction count as the weaker one."""
    lines = text.splitlines()
    headers = [number for number, line in enumerate(lines) if is_header(line)]
    if len(headers) != 1:
        raise InputError(
            f"the topology has {counted(len(headers), 'header line')} starting with GPU0; "
            "paste the whole output of `nvidia-smi topo -m` from one machine"
        )
    header = cells(lines[headers[0]])
    names = [word for word in header if _GPU.fullmatch(word)]
    rows = [row for row in map(cells, lines[headers[0] + 1 :]) if row and _GPU.fullmatch(row[0])]
    if [row[0] for row in rows] != names:
        raise InputError(
            f"the topology has columns {' '.join(names)} but rows "
            f"{' '.join(row[0] for row in rows) or 'for none'}; paste every row, unwrapped"
        )
    stated = [_links_in(row, names) for row in rows]
    span = range(len(names))
    links = tuple(
        tuple("X" if a == b else weaker(stated[a][b], stated[b][a]) for b in span) for a in span
    )
    return Matrix(links, _numa_nodes(header, rows))


def _links_in(row: list[str], names: list[str]) -> list[str]:
    links = ["SYS" if word == "SOC" else word for word in row[1 : len(names) + 1]]  # old drivers
    if len(links) < len(names):
        raise InputError(
            f"topology row {row[0]} has {counted(len(links), 'link')} for {len(names)} GPUs; "
            "paste the whole row, unwrapped"
        )
    for name, link in zip(names, links, strict=True):
        if name == row[0] and link != "X":
            raise InputError(f"topology row {row[0]} has {quoted(link)} for itself; write X")
        if name != row[0] and link not in _PCIE_LEVELS and not _NVLINK.fullmatch(link):
            raise InputError(
                f"topology row {row[0]}, column {name}: {quoted(link)} is not a link; "
                f"write NV<count> or one of {', '.join(_PCIE_LEVELS)}"
            )
    return links


def _numa_nodes(header: list[str], rows: list[list[str]]) -> tuple[int | None, ...]:
    """Each card's NUMA node.

    From the NUMA column. Old drivers have none: cards beside the same CPUs then share a node.
    """
    if "CPU" not in header:
        return (None,) * len(rows)
    column = header.index("CPU") + 1  # a row starts with its own name
    affinities = [[*row[column : column + 2], "", ""][:2] for row in rows]
    if any(numa.isdecimal() for _, numa in affinities):
        return tuple(int(numa) if numa.isdecimal() else None for _, numa in affinities)
    known = {cpus for cpus, _ in affinities if _CPU_LIST.fullmatch(cpus)}
    ordered = sorted(known, key=lambda cpus: [int(n) for n in re.findall(r"\d+", cpus)])
    return tuple(ordered.index(cpus) if cpus in known else None for cpus, _ in affinities)
