"""What the costliest questions cost, in CPU time: ``python -m benchmarks.searches [PART...]``."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from msgspec.structs import replace
from tabulate import tabulate

from benchmarks import synthetic
from benchmarks.offline import timed
from gpuctl import Booking, Ledger, Placement, make_policy, place
from gpuctl.core.allocator.ceilings import Ceilings
from gpuctl.core.allocator.preemption import plan_preemption
from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import MigSlice
from tests import making
from tests.testbed import specs

SLICE = {"annotations": {"gpuctl.io/mig": "1g.10gb"}}


def _tenant(name, node, card, memory_mib, priority, **more):
    made = specs.pod(name, memory=f"{memory_mib}Mi", nodeName=node, priority=priority, **more)
    device = {"uuid": f"GPU-{node}-{card}", "memoryMiB": memory_mib, "compute": 0}
    record = {"version": 1, "podUID": name, "node": node, "containers": {"main": [device]}}
    made["metadata"]["uid"] = name
    made["metadata"]["annotations"]["gpuctl.io/allocation"] = json.dumps(record)
    return made | {"status": {"phase": "Running"}}


def mixed(nodes):
    """Twenty bound and ten waiting pods a node, of three priorities. Many fit only by evicting."""
    draw = random.Random(3)
    yield from synthetic.nodes(nodes)
    for n in range(20 * nodes):
        size_mib, priority = draw.randrange(30, 53) * 512, draw.randrange(3)
        yield _tenant(f"bound-{n}", f"n{n // 20}", n % 20 % 8, size_mib, priority)
    for n in range(10 * nodes):
        size_mib = draw.randrange(16, 120) * 512
        yield specs.pod(f"waiting-{n}", memory=f"{size_mib}Mi", priority=draw.randrange(3))


def hopeless(nodes):
    """Two urgent pods a node, of many sizes, which no eviction can help."""
    yield from synthetic.nodes(nodes)
    for n in range(nodes):
        for card in range(synthetic.CARDS):
            yield _tenant(f"large-{n}-{card}", f"n{n}", card, 60000, 1)
        yield _tenant(f"small-{n}", f"n{n}", 0, 1000, 0)
    for n in range(2 * nodes):
        yield specs.pod(f"urgent-{n}", memory=f"{30000 + n}Mi", priority=1)


def budgeted(nodes):
    """One card, one victim with a disruption budget of its own, and one urgent pod a node."""
    for n in range(nodes):
        cards, labels = specs.devices(f"n{n}"), {"app": f"a{n}"}
        yield from (specs.node(f"n{n}", cards), specs.gpunode(f"n{n}", cards))
        yield _tenant(f"victim-{n}", f"n{n}", 0, 10000, 0, labels=labels)
        yield specs.pod(f"urgent-{n}", memory="10000Mi", priority=1)
        yield {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": f"a{n}"},
            "spec": {"selector": {"matchLabels": labels}},
            "status": {"disruptionsAllowed": 1},
        }


def _preempting(objects):
    def write(folder, size):
        dump = folder / "dump.json"
        dump.write_text(json.dumps({"kind": "List", "items": list(objects(size))}))
        return dump, "--preempt"

    return write


def overloaded(folder, pods):
    """One-card pods, each with its own CPU, come ten times as fast as four nodes can run them."""
    draw, nodes, trace = random.Random(4), folder / "nodes.csv", folder / "pods.csv"
    hosts = (f"n{n},96000,800000,8,T4\n" for n in range(4))
    nodes.write_text("sn,cpu_milli,memory_mib,gpu,model\n" + "".join(hosts))
    rows = (
        f"p{n},{draw.randrange(1000, 16000)},1000,1,1000,{n},{n + draw.randrange(640)}\n"
        for n in range(pods)
    )
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
    trace.write_text(header + "".join(rows))
    return nodes, trace, "--replay"


def growth():
    cases = [
        ("--preempt, three priorities", _preempting(mixed), 30, "nodes"),
        ("--preempt, hopeless pods", _preempting(hopeless), 20, "nodes"),
        ("--preempt, a budget for each victim", _preempting(budgeted), 50, "nodes"),
        ("--replay, overloaded", overloaded, 400, "pods"),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, write, size, unit in cases:
            small_s, large_s = (timed(*write(Path(folder), n))[0] for n in (size, 10 * size))
            rows.append([name, f"{size} {unit}", small_s, large_s, large_s / small_s])
    header = ["Case", "Size", "CPU s", "At 10 times", "Ratio"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".1f"), end="\n\n", flush=True)


def partly_used(nodes):
    """Each card has one tenant, of 2 to 15 GiB."""
    draw = random.Random(5)
    ledger = Ledger(making.machine("8xh100", f"n{n}") for n in range(nodes))
    for node in list(ledger.nodes()):
        for card in node.cards:
            grants = (Grant("main", card.uuid, draw.randrange(2048, 15360), 0),)
            ledger.book(Booking(uid=card.uuid, name=card.uuid, node=node.name, grants=grants))
    return ledger


def nearly_cut(nodes):
    """Each of a node's seven MIG cards has one slice free."""
    card = making.machine("2xa100-mig").cards[0]
    ledger = Ledger()
    for n in range(nodes):
        node = making.node(f"n{n}", *[card.memory_mib] * 7)
        cards = tuple(replace(card, uuid=each.uuid, index=each.index) for each in node.cards)
        ledger.set_node(replace(node, cards=cards))
        for each in cards:
            starts = [start for start in range(7) if start != (n + each.index) % 7]
            places = (MigSlice("1g.10gb", start, 1) for start in starts)
            grants = tuple(Grant("main", each.uuid, 9728, 14, place) for place in places)
            ledger.book(Booking(uid=each.uuid, name=each.uuid, node=node.name, grants=grants))
    return ledger


def _containers(*sizes_gib):
    return [specs.container(f"c{n}", memory=f"{size}Gi") for n, size in enumerate(sizes_gib)]


def _decide(ledger, policy, *containers, **written):
    """The CPU seconds that it takes to find a pod's place, its victims or its refusal."""
    request = making.request(*containers, priority=1, **written)
    began = time.process_time()
    policy.observe(ledger, request)
    outcome = place(ledger, request, None, policy)
    if isinstance(outcome, Placement):
        ledger.book(Booking.of(request, outcome))
    else:
        plan_preemption(ledger, request, policy)
    return time.process_time() - began, outcome


def worst():
    many, close = _containers(*[40] * 9), _containers(*range(22, 46, 2), 30, 31, 33, 35)
    cases = [
        ("9 containers of 40Gi", partly_used, {"memory": "1Gi"}, many, {}),
        ("16 that nearly fill a node", partly_used, {"memory": "1Gi"}, close, {}),
        ("64 containers", partly_used, {"memory": "1Gi"}, _containers(*[7, 8, 9, 10] * 16), {}),
        ("8 whole cards", partly_used, {"memory": "1Gi"}, [], {"gpu": 8}),
        ("8 slices, of 7", nearly_cut, SLICE, [], SLICE | {"gpu": 8}),
    ]
    rows = []
    for name, cluster, ordinary, containers, written in cases:
        rows.append([name])
        for nodes in (40, 1000):
            ledger, policy = cluster(nodes), make_policy()
            Ceilings.of(ledger)
            _decide(ledger, policy, **ordinary)
            with ledger.trial():
                usual_s = median(_decide(ledger, policy, **ordinary)[0] for _ in range(200))
            _decide(ledger, policy, gpu=9)  # the arrays catch up with the undoing
            hard_s, outcome = _decide(ledger, policy, *containers, **written)
            rows[-1] += [1000 * hard_s, round(hard_s / usual_s)]
        rows[-1].append(making.code(outcome))
    header = ["Pod", "40 nodes, ms", "Ordinary pods", "1,000 nodes, ms", "Ordinary pods", "Answer"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".0f"), end="\n\n", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (worst, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default both")
    for name in parser.parse_args().parts or parts:
        parts[name]()
