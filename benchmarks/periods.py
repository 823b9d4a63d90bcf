"""How right `plan --prometheus` is, and how fast: ``python -m benchmarks.periods TRACES``."""

import argparse
import csv
import io
import tarfile
import tempfile
from collections import defaultdict
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.offline import timed_afresh
from benchmarks.planning import show
from tests import histories
from tests.histories import DAY, END_S, HOUR, UNTIL, History, Node, Pod
from tests.running import as_stdin, plan
from tests.testbed import prometheus

_TRACE_STEP_S, _TYPE = 57, "p4de.24xlarge"


def _samples(path):
    """By pod, its times and its values."""
    found = defaultdict(list)
    with tarfile.open(path) as archive:
        (member,) = (each for each in archive if each.name.endswith(".csv"))
        for row in csv.DictReader(io.TextIOWrapper(archive.extractfile(member))):
            found[row["container_ip"]].append((float(row["timestamp_anon"]), float(row["value"])))
    return {pod: np.array(sorted(each)).T for pod, each in found.items()}


def genai_samples(folder):
    """The duty cycle and the bytes in use: by pod, the times and the values."""
    names = "pod_gpu_duty_cycle_anon.tar.gz", "pod_gpu_memory_used_bytes_anon.tar.gz"
    return [_samples(Path(folder, name)) for name in names]


def genai_history(folder):
    """Each pod has a card from its first sample to its last. A node is there while it has pods."""
    duty, memory = genai_samples(folder)
    shift_s = END_S - max(times_s[-1] for times_s, _ in memory.values())
    first_s = min(times_s[0] for times_s, _ in memory.values()) + shift_s
    history = History(first_s, END_S, scrape_s=_TRACE_STEP_S)

    def curve(samples, unit=1):
        return lambda times_s: np.interp(times_s - shift_s, *samples) / unit

    for number, name in enumerate(sorted(memory, key=lambda each: memory[each][0][0])):
        start_s, end_s = memory[name][0][[0, -1]] + shift_s + (0, _TRACE_STEP_S)
        if number % 8 == 0:
            history.nodes.append(Node(f"n{number // 8}", _TYPE, start_s, end_s))
        node = history.nodes[-1]
        node.end_s = max(node.end_s, end_s)
        busy, used = curve(duty.get(name, ([0], [0]))), curve(memory[name], 2**20)
        place = node, number % 8, start_s, end_s
        history.pods.append(Pod("genai", f"app{number}", f"app{number}-0", *place, busy, used))
    return history


def genai(scratch, options):
    history, prices = genai_history(options.traces), histories.prices(scratch / "prices.csv")
    with prometheus.running(scratch) as url:
        prometheus.write(url, chain(history.kube_state_metrics(), history.nvidias_exporter()))
        flags = "--prometheus", url, "--since", "30d", "--until", UNTIL, "--prices", prices
        found = plan(*flags, objects=history.objects_at(END_S))["plan"]
    period = found["period"]
    rows = [
        ("Cost", period["cost"], history.cost()),
        (
            "Card-hours held",
            period["cardsHeld"]["mean"] * period["hours"],
            sum(map(history.hours, history.pods)),
        ),
        ("Hours of data", period["hours"], (END_S - history.start_s) / HOUR),
    ]
    show([(*row, row[1] / row[2]) for row in rows], ["", "plan", "The trace's own sum", "Ratio"])
    print(
        f"Could have cost {period['possibleCost']:.0f}. Sizes proposed: {len(found['resize'])}.\n"
    )


def month(scratch, options):
    """A thousand nodes by day, of which some come and go, as do most pods."""
    history = histories.generated(0, 30, options.nodes * 10 // 42, scrape_s=HOUR)
    flags = "--prices", str(histories.prices(scratch / "prices.csv")), "--no-further"
    (dump := scratch / "dump.json").write_text(as_stdin(history.objects_at(END_S - 14 * HOUR)))
    (folder := scratch / "dumps").mkdir()
    for time_s in range(END_S - 30 * DAY, END_S, 5 * HOUR):
        name = datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H.json")
        (folder / name).write_text(as_stdin(history.objects_at(time_s)))
    runs = {"One dump": (), "--history, a dump every 5 hours": ("--history", str(folder))}
    with prometheus.running(scratch, "--query.lookback-delta=90m") as url:
        prometheus.write(url, chain(history.kube_state_metrics(), history.nvidias_exporter()))
        runs["--prometheus"] = "--prometheus", url, "--until", UNTIL
        taken = {
            n: timed_afresh(dump, None, *flags, *each, verb="plan") for n, each in runs.items()
        }
    rows = [(name, s, s / taken["One dump"][0], round(mib)) for name, (s, mib) in taken.items()]
    show(rows, [f"{len(history.pods):,} pods in all", "CPU s", "/ one dump", "Peak MiB"])


if __name__ == "__main__":
    parts = {each.__name__: each for each in (genai, month)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", help="the folder with the two archives of Alibaba's GenAI trace")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--nodes", type=int, default=1000)
    options = parser.parse_args()
    for part in [parts[options.only]] if options.only else parts.values():
        with tempfile.TemporaryDirectory() as temporary:
            part(Path(temporary), options)
