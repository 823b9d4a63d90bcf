"""Common servers. Each is written as the contents of a machine file."""

from collections.abc import Callable
from typing import Any

# DGX-1's cube mesh: two fully linked quads, each card also linked to its twin in the other.
_DGX1_DOUBLE_LINKS = ({0, 3}, {1, 2}, {2, 3}, {4, 7}, {5, 6}, {6, 7}, {0, 4}, {1, 5})


def _dgx1(a: int, b: int) -> str:
    if {a, b} in _DGX1_DOUBLE_LINKS:
        return "NV2"
    return "NV1" if a // 4 == b // 4 or a % 4 == b % 4 else "SYS"


def _two_per_switch(a: int, b: int) -> str:
    if a // 4 != b // 4:
        return "SYS"
    return "PIX" if a // 2 == b // 2 else "NODE"


def _bridged_pairs(a: int, b: int) -> str:
    return "NV12" if a // 2 == b // 2 else "SYS"


def _server(
    count: int,
    model: str,
    link: str | Callable[[int, int], str],
    *,
    cpus: int,
    memory_gib: int,
    sockets: int = 1,
    mig: bool = False,
) -> dict[str, Any]:
    def row(a: int) -> list[str]:
        links = (link if isinstance(link, str) else link(a, b) for b in range(count))
        marked = ("X" if a == b else word for b, word in enumerate(links))
        return [f"GPU{a}", *marked, "N/A", str(a * sockets // count)]

    header = [*(f"GPU{a}" for a in range(count)), "CPU Affinity", "NUMA Affinity"]
    topology = "\n".join(" ".join(line) for line in [header, *map(row, range(count))])
    return {
        "model": model,
        "mig": mig,
        "cpus": cpus,
        "hostMemoryGiB": memory_gib,
        "topology": topology,
    }


_A100 = "NVIDIA A100-SXM4-80GB"
_H100 = "NVIDIA H100 80GB HBM3"

PRESETS: dict[str, dict[str, Any]] = {
    "1xt4": _server(1, "Tesla T4", "PHB", cpus=16, memory_gib=64),
    "4xt4": _server(4, "Tesla T4", "PHB", cpus=48, memory_gib=192),
    "1xl4": _server(1, "NVIDIA L4", "PHB", cpus=16, memory_gib=64),
    "4xl4": _server(4, "NVIDIA L4", "PHB", cpus=48, memory_gib=192),
    "4xa10g": _server(4, "NVIDIA A10G", "PHB", cpus=48, memory_gib=192),
    "8xl40s": _server(8, "NVIDIA L40S", _two_per_switch, cpus=192, memory_gib=1536, sockets=2),
    "dgx1-v100": _server(8, "Tesla V100-SXM2-32GB", _dgx1, cpus=80, memory_gib=512, sockets=2),
    "4xa100-pairs": _server(
        4, "NVIDIA A100 80GB PCIe", _bridged_pairs, cpus=96, memory_gib=880, sockets=2
    ),
    "8xa100": _server(8, _A100, "NV12", cpus=256, memory_gib=2048, sockets=2),
    "8xh100": _server(8, _H100, "NV18", cpus=224, memory_gib=2048, sockets=2),
    "8xh200": _server(8, "NVIDIA H200", "NV18", cpus=224, memory_gib=2048, sockets=2),
    "8xb200": _server(8, "NVIDIA B200", "NV18", cpus=224, memory_gib=2048, sockets=2),
    # NVLink is off on a card in MIG mode.
    "2xa30-mig": _server(2, "NVIDIA A30", "PHB", cpus=32, memory_gib=256, mig=True),
    "2xa100-mig": _server(2, _A100, "PHB", cpus=48, memory_gib=340, mig=True),
    "8xh100-mig": _server(
        8, _H100, _two_per_switch, cpus=224, memory_gib=2048, sockets=2, mig=True
    ),
}
