"""From what was read to each check's verdict. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuctl.agent.devices.routes import Choice
from gpuctl.agent.doctor.host import Kernel
from gpuctl.agent.doctor.report import Check, Status
from gpuctl.agent.gpu.base import (
    OLDEST_DRIVER,
    Advice,
    DeviceNode,
    DriverError,
    DriverReport,
    Instance,
    Sample,
)
from gpuctl.agent.gpu.health import REMAP_FAILED, recovery_asked
from gpuctl.agent.gpu.inventory import Inventory
from gpuctl.core.model.inventory import Card
from gpuctl.hardware.matrix import Links
from gpuctl.text import counted

_KERNEL_LOG = "look for Xid lines in `dmesg`, then reset the card or reboot"
_RESET = (
    "drain the node, run `nvidia-smi -r -i INDEX` or reboot, and uncordon the node and then "
    "`--gpu INDEX`"
)
_LEVELS = {
    "mig": "MIG limits each slice's memory and compute",
    "cgroup": "the driver limits each container's memory",
    "library": "HAMi-core limits each container that loads it, with the watchdog behind it",
}


class CardReading(Struct):
    """All that was read of one card."""

    card: Card
    sample: Sample | None = None
    nodes: list[DeviceNode] | None = None
    instances: list[Instance] = []
    error: Advice | None = None
    agents_fault: str = ""
    """What an agent on this host has recorded, such as an Xid."""
    outside_pods_mib: int = 0
    """Memory of compute processes that are in no pod."""


def driver_failed(error: DriverError, kernel: Kernel) -> Check:
    """The driver cannot be opened. The kernel tells which part is missing."""
    found, fix, drivers = [error.problem], error.fix, kernel.pci_drivers
    if kernel.module_version:
        found.append(f"kernel module {kernel.module_version} is loaded")
        if "is missing" in error.problem:
            fix = (
                f"install the libraries of driver {kernel.module_version}, or give their folder "
                "with --driver-root; in a pod, use the NVIDIA container runtime"
            )
    elif drivers is not None:
        found.append(f"the PCI bus has {counted(len(drivers), 'NVIDIA GPU')}")
        if others := sorted(set(drivers) - {"", "nvidia"}):
            found.append(f"{others[0]} holds {'it' if len(drivers) == 1 else 'them'}")
            fix = f"unbind or blacklist {others[0]}, then install the NVIDIA driver and reboot"
    return Check("driver", "fail", "; ".join(found), fix or "run `nvidia-smi` to see why")


def driver_opened(report: DriverReport, emulated: str) -> Check:
    """Whether the driver's version is one that gpuctl supports."""
    if emulated:
        return Check("driver", "ok", f"emulated ({emulated})")
    if not report.version:
        return Check("driver", "warn", "it does not state its version", "run `nvidia-smi`")
    found = report.version + (f", CUDA {report.cuda_version}" if report.cuda_version else "")
    if _numbers(report.version) < _numbers(OLDEST_DRIVER):
        fix = f"upgrade to driver {OLDEST_DRIVER} or later"
        return Check("driver", "fail", f"{found}, which is too old", fix)
    return Check("driver", "ok", found)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def card_count(inventory: Inventory, report: DriverReport, kernel: Kernel) -> Iterator[Check]:
    """Speaks up only if cards are missing."""
    listed = len(inventory.cards) + len(report.silent) + report.display_cards
    on_bus = len(kernel.pci_drivers or ())
    if not inventory.cards and not report.silent:
        fix = "run `nvidia-smi`; in a pod, set NVIDIA_VISIBLE_DEVICES=all"
        yield Check("cards", "fail", "the driver lists no GPU", fix)
    elif listed < on_bus:
        found = f"the PCI bus has {counted(on_bus, 'NVIDIA GPU')}, and the driver lists {listed}"
        yield Check("cards", "warn", found, f"unless the rest are passed to a VM, {_KERNEL_LOG}")


def cards(readings: Sequence[CardReading], report: DriverReport, ignored_mib: int) -> list[Check]:
    """One check for each card, in order."""
    checks = [_card(each, report.restricted.get(each.card.uuid), ignored_mib) for each in readings]
    for index, advice in report.silent.items():
        found = f"it does not answer: {advice.problem}"
        checks.append(Check("card", "fail", found, advice.fix or _KERNEL_LOG, index))
    return sorted(checks, key=lambda check: check.gpu or 0)


def _card(reading: CardReading, restricted: Advice | None, ignored_mib: int) -> Check:
    card, sample = reading.card, reading.sample
    facts = [card.model, f"{card.memory_mib:,} MiB" if card.memory_mib else "no size"]
    if sample and sample.used_mib and sample.used_mib >= ignored_mib:
        facts.append(f"{sample.used_mib:,} MiB in use")
    if card.mig:
        facts.append(f"MIG mode with {counted(len(reading.instances), 'slice')}")
    failures, warnings = _failures(reading, restricted), _warnings(reading, restricted, ignored_mib)
    status: Status = "fail" if failures else "warn" if warnings else "ok"
    advice = failures + warnings
    found = "; ".join([", ".join(facts), *(each.problem for each in advice)])
    fix = "; ".join(dict.fromkeys(each.fix for each in advice))
    return Check("card", status, found, fix.replace("INDEX", str(card.index)), card.index)


def _failures(reading: CardReading, restricted: Advice | None) -> list[Advice]:
    failures, sample = [], reading.sample
    if reading.error:
        failures.append(Advice(reading.error.problem, reading.error.fix or _KERNEL_LOG))
    if restricted and not reading.card.healthy and restricted not in failures:
        failures.append(restricted)
    if sample and sample.recovery_action:
        failures.append(Advice(recovery_asked(sample.recovery_action), _RESET))
    if sample and sample.remap_failed:
        failures.append(Advice(REMAP_FAILED, "have the card replaced"))
    elif reading.agents_fault:
        failures.append(Advice(f"the agent has taken it out ({reading.agents_fault})", _RESET))
    if reading.nodes == []:
        problem = "it has no device node of its own, as under WSL, which is not supported"
        failures.append(Advice(problem, "use a Linux host or VM"))
    return failures


def _warnings(reading: CardReading, restricted: Advice | None, ignored_mib: int) -> list[Advice]:
    warnings, card = [], reading.card
    if restricted and card.healthy:
        warnings.append(Advice(f"it is offered only whole: {restricted.problem}", restricted.fix))
    if not card.memory_mib:
        problem = (
            "it shares the host's memory, so pods can ask only for compute, and are not watched"
        )
        warnings.append(Advice(problem, "say how much to offer with --unified-memory-mib"))
    if reading.outside_pods_mib >= max(ignored_mib, 1) and not card.mig:
        problem = (
            f"CUDA processes outside any pod hold {reading.outside_pods_mib:,} MiB, "
            "so it cannot be booked whole"
        )
        warnings.append(Advice(problem, "stop those that `nvidia-smi -i INDEX` lists"))
    return warnings


def links(listed: Sequence[Card], matrix: Links, report: DriverReport) -> Check:
    """How the pairs of cards are joined, and whether their NVLinks carry traffic."""
    pairs = Counter(link for row, words in enumerate(matrix) for link in words[:row])
    found = ", ".join(f"{counted(n, 'pair')} {link}" for link, n in pairs.most_common())
    # MIG mode turns peer access off by design.
    whole = {card.uuid for card in listed if not card.mig}
    if denied := sum(whole.issuperset(pair) for pair in report.denied_pairs):
        found += f"; NVLink is up but peer access is denied for {counted(denied, 'pair')}"
        fix = "on a board with NVSwitch, check `systemctl status nvidia-fabricmanager`"
        return Check("links", "warn", found, fix)
    return Check("links", "ok" if found else "skip", found or "not known")


def limits(inventory: Inventory, *, emulated: bool, has_library: bool) -> Iterator[Check]:
    """What would hold a share to its memory: one check for each different answer."""
    indices: defaultdict[tuple[str, Advice | None], list[str]] = defaultdict(list)
    for uuid, card in inventory.cards.items():
        why = inventory.unlimited.get(uuid)
        answer = ("library", None) if why and has_library else (card.enforcement, why)
        indices[answer].append(str(card.index))
    for (level, why), which in indices.items():
        found = level + ("" if len(indices) == 1 else f" on GPU {', '.join(which)}")
        if why is None:
            yield Check("limits", "ok", f"{found}: {_LEVELS[level]}")
        else:
            found += f": overuse is evicted after the fact, because {why.problem}"
            fix = why.fix and f"{why.fix}, or set limitLibraryImage"
            yield Check("limits", "ok" if emulated else "warn", found, fix)


def processes(readings: Sequence[CardReading], kernel: Kernel) -> Check:
    """Whether memory can be traced to processes, which the watchdog and usage reports need."""
    samples = {each.card.index: each.sample for each in readings if each.sample}
    if not samples:
        return Check("processes", "skip", "no card could be measured")
    if blind := [str(index) for index, sample in samples.items() if not sample.processes_known]:
        found = f"the driver does not list those on GPU {', '.join(blind)}, so use is not measured"
        return Check("processes", "warn", found, f"run as root, on driver {OLDEST_DRIVER} or later")
    if kernel.sees_host_pids is False:
        found = "this is not the host's PID namespace, so they cannot be traced to pods from here"
        return Check("processes", "warn", found, "run on the host, or in a pod with hostPID: true")
    count = len({process.pid for sample in samples.values() for process in sample.processes})
    return Check("processes", "ok", f"the driver lists them; {count or 'none'} now")


def route(choice: Choice) -> Check:
    """Whether a container would get its card and the driver's libraries."""
    if not choice.route:
        return Check("route", "fail", choice.evidence, choice.problem)
    found = f"{choice.route}: {choice.evidence}"
    by_class = "install with --runtime-class" if choice.needs_runtime_class else ""
    fix = choice.problem or by_class
    return Check("route", "warn" if fix else "ok", found, fix)


def dra(choice: Choice) -> Check:
    """Whether the container runtime would apply the spec that serves a claim."""
    if choice.dra_problem:
        return Check("dra", "fail", "the node would keep the device plugin", choice.dra_problem)
    return Check("dra", "ok", "the container runtime would apply a claim's CDI spec")
