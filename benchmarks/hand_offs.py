"""The burst of `benchmarks.burst` through each hand-off: ``python -m benchmarks.hand_offs``.

`serve` starts with the scheduler, so under DRA it also makes or adopts the claims while timed.
Pods with claims of their own name templates, and are as the webhook would leave them.
"""

import copy

from tabulate import tabulate

from benchmarks.burst import each, furnish, pods_per_second, queue, read_options
from gpuctl.kube import paths
from gpuctl.objects import names
from tests.testbed import specs, tools
from tests.testbed.cluster import Cluster
from tests.testbed.waiting import eventually

CASES = "dra", "own-claims", "device-plugin"


def with_own_claims(cluster, pods):
    templates = {}
    for pod in pods:
        resources = pod["spec"]["containers"][0]["resources"]
        name = (memory := resources["limits"][names.MEMORY]).lower()
        templates[name] = specs.template(name, specs.request(memory=memory))
        resources["claims"] = [{"name": "gpu"}]
        pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": name}]
        pod["metadata"]["annotations"] = {names.CLAIMS: "gpu"}
    cluster.delete(path := paths.claim_templates("default", ""))
    each(lambda template: cluster.post(path, template), templates.values())
    return pods


def slice_versions(cluster):
    return {each["metadata"]["resourceVersion"] for each in cluster.items(paths.resource_slices())}


def rate(cluster, nodes, pods, case):
    """The pods a second, and how many ResourceSlices were written meanwhile."""
    hand_off, pods = "device-plugin" if case == "device-plugin" else "dra", copy.deepcopy(pods)
    flags, status = ("--hand-off", hand_off), {"status": {"handOff": hand_off}}
    each(lambda name: cluster.patch(f"{paths.gpunodes(name)}/status", status), nodes)
    if hand_off == "dra" and not slice_versions(cluster):  # a running cluster has its mirror
        cluster.serve(*flags)
        eventually(lambda: len(slice_versions(cluster)) == len(nodes), every_s=3)
        cluster.kill_programs()
    if case == "own-claims":
        queue(cluster, with_own_claims(cluster, pods))
        eventually(lambda: len(cluster.items(paths.resource_claims())) == len(pods), every_s=3)
    else:
        queue(cluster, [specs.with_claim(pod) for pod in pods] if case == "dra" else pods)
    config, before = cluster.scheduler_config("http://127.0.0.1:1", *flags), slice_versions(cluster)
    serve = cluster.serve(*flags)
    config["extenders"][0]["urlPrefix"] = f"{serve.url}/scheduler"
    found = pods_per_second(cluster, config, len(pods))
    serve.kill()
    claims = cluster.items(paths.resource_claims())
    assert sum(bool(c["status"].get("reservedFor")) for c in claims) == len(claims)
    assert len(claims) == (len(pods) if hand_off == "dra" else 0)
    queue(cluster, [])
    # Or the next round would pay for this one's clearing up.
    eventually(lambda: not cluster.items(f"{paths.resource_claims()}?limit=1"), limit_s=600)
    return found, len(slice_versions(cluster) - before)


if __name__ == "__main__":
    options = read_options(__doc__, CASES)
    results = {case: [] for case in options.parts or CASES}
    with Cluster(gates=tools.LATER_GATES) as testbed:
        hosts, burst = furnish(testbed, options.nodes, options.pods)
        for _ in range(options.rounds):
            for case, found in results.items():
                found.append(rate(testbed, hosts, burst, case))
    rows = []
    for case, found in results.items():
        rates, writes = zip(*found, strict=True)
        rows.append([case, ", ".join(f"{each:.0f}" for each in rates), sum(rates), sum(writes)])
    rows = [[*row[:2], row[2] / rows[0][2], row[3]] for row in rows]
    header = ["Pods", "A second", "To the first", "Slices written"]
    print(tabulate(rows, header, tablefmt="rst", floatfmt=".2f"))
