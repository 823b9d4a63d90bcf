"""The burst of `benchmarks.burst` through each hand-off: ``python -m benchmarks.hand_offs``.

`serve` starts with the scheduler, so under DRA it also creates the claims while it is timed. In the
last case it has done that first, as it has for pods that waited while it was up.
"""

import copy

from tabulate import tabulate

from benchmarks.burst import each, furnish, pods_per_second, queue, read_options
from gpuctl.kube import paths
from tests.testbed import specs
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

CASES = {
    "device-plugin": ("device-plugin", False),
    "dra": ("dra", False),
    "dra, the claims exist": ("dra", True),
}


def rate(cluster, nodes, pods, hand_off, claims_first):
    flags, status = ("--hand-off", hand_off), {"status": {"handOff": hand_off}}
    each(lambda name: cluster.patch(f"{paths.gpunodes(name)}/status", status), nodes)
    if hand_off == "dra":
        pods = [specs.with_claim(pod) for pod in copy.deepcopy(pods)]
    queue(cluster, pods)
    config = cluster.scheduler_config("http://127.0.0.1:1", *flags)
    serve = cluster.serve(*flags)
    if claims_first:
        eventually(lambda: len(cluster.items(paths.resource_claims())) == len(pods), every_s=3)
    config["extenders"][0]["urlPrefix"] = f"{serve.url}/scheduler"
    found = pods_per_second(cluster, config, len(pods))
    serve.kill()
    claims = cluster.items(paths.resource_claims())
    assert sum(bool(c["status"].get("reservedFor")) for c in claims) == len(claims)
    assert len(claims) == (len(pods) if hand_off == "dra" else 0)
    queue(cluster, [])
    # Or the next round would pay for this one's clearing up.
    eventually(lambda: not cluster.items(f"{paths.resource_claims()}?limit=1"), limit_s=600)
    return found


if __name__ == "__main__":
    options, rates = read_options(__doc__), {name: [] for name in CASES}
    with Cluster() as testbed:
        names, burst = furnish(testbed, options.nodes, options.pods)
        for _ in range(options.rounds):
            for name, found in rates.items():
                found.append(rate(testbed, names, burst, *CASES[name]))
    usual = sum(rates["device-plugin"])
    rows = [
        [name, ", ".join(f"{r:.0f}" for r in found), f"{sum(found) / usual:.2f}"]
        for name, found in rates.items()
    ]
    print(tabulate(rows, ["Hand-off", "Pods a second", "This / device-plugin"], tablefmt="rst"))
