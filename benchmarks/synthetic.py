"""A large cluster, as API objects."""

import json
import random

from tests.testbed import specs

CARDS, CARD_MIB, BOUND_PER_NODE = 8, 81000, 20


def cards(name):
    return specs.devices(name, CARDS, CARD_MIB, "NVIDIA H100 80GB HBM3")


def nodes(count):
    for name in (f"n{number}" for number in range(count)):
        yield specs.node(name, cards(name), cpu="192")
        yield specs.gpunode(name, cards(name))


def _pod(name, memory_mib, cpu, **spec):
    made = specs.pod(
        name, memory=f"{memory_mib}Mi", cpu=str(cpu), labels={"app": f"a{memory_mib}"}, **spec
    )
    made["metadata"] |= {"uid": f"uid-{name}", "resourceVersion": "1"}
    return made


def bound(node_count):
    """They take about half of the memory."""
    draw = random.Random(1)
    for number in range(node_count * BOUND_PER_NODE):
        node, slot = f"n{number // BOUND_PER_NODE}", number % BOUND_PER_NODE
        memory_mib = draw.randrange(8, 53) * 512
        made = _pod(f"bound-{number}", memory_mib, 2, nodeName=node)
        device = {"uuid": f"GPU-{node}-{slot % 7}", "memoryMiB": memory_mib, "compute": 0}
        record = {
            "version": 1,
            "podUID": made["metadata"]["uid"],
            "node": node,
            "containers": {"main": [device]},
        }
        made["metadata"]["annotations"]["gpuctl.io/allocation"] = json.dumps(record)
        yield made | {"status": {"phase": "Running"}}


def waiting(count):
    """Of 120 sizes. At ten to a node, they need about all that the bound ones leave."""
    draw = random.Random(2)
    for number in range(count):
        size = draw.randrange(120)
        yield _pod(f"waiting-{number}", 2048 + size * 512, 1 + size // 20)
