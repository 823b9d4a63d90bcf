"""The invariants, judged from the API server's JSON alone. It must share no code with gpuctl."""

import json
from collections import defaultdict
from itertools import combinations

RECORD = "gpuctl.io/allocation"


def is_live(pod):
    return pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")


def key(pod):
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def record_of(pod):
    """By container, the devices of a record that is valid for this pod."""
    record = json.loads(pod["metadata"].get("annotations", {}).get(RECORD, "{}"))
    own = (pod["metadata"]["uid"], pod["spec"].get("nodeName"))
    return record["containers"] if (record.get("podUID"), record.get("node")) == own else {}


def _moments(pod):
    """Each set of containers that can run at once."""
    sidecars = []
    for container in pod["spec"].get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            sidecars.append(container["name"])
        else:
            yield [*sidecars, container["name"]]
    yield sidecars + [container["name"] for container in pod["spec"]["containers"]]


def _most(pod, uuid, field):
    record = record_of(pod)
    return max(
        sum(d[field] for name in moment for d in record.get(name, ()) if d["uuid"] == uuid)
        for moment in _moments(pod)
    )


def overbooked(pods, gpunodes):
    """A sentence for each card that is promised more than it has."""
    sizes = {
        (node["metadata"]["name"], card["uuid"]): card["memoryMiB"]
        for node in gpunodes
        for card in node.get("status", {}).get("devices", ())
    }
    tenants, slices = defaultdict(dict), defaultdict(set)
    for pod in filter(is_live, pods):
        for device in (d for devices in record_of(pod).values() for d in devices):
            card = (pod["spec"]["nodeName"], device["uuid"])
            tenants[card][key(pod)] = pod
            if mig := device.get("mig"):
                slices[card].add((key(pod), range(mig["start"], mig["start"] + mig["size"])))
    found = []
    for card, on_card in tenants.items():
        memory = sum(_most(pod, card[1], "memoryMiB") for pod in on_card.values())
        compute = [_most(pod, card[1], "compute") for pod in on_card.values()]
        if card not in sizes:
            found.append(f"{card} does not exist, and {sorted(on_card)} are on it")
        elif memory > sizes[card] or sum(compute) > 100 or (100 in compute and len(compute) > 1):
            found.append(f"{card}: {memory} MiB and {compute} compute for {sorted(on_card)}")
        for one, other in combinations(slices[card], 2):
            if set(one[1]) & set(other[1]):
                found.append(f"{card}: the slices of {one[0]} and {other[0]} overlap")
    return found


def cards_held(pods, namespace, card_mib):
    """What a namespace's pods cost their queue."""
    return sum(
        max(_most(pod, uuid, "memoryMiB") / card_mib, _most(pod, uuid, "compute") / 100)
        for pod in pods
        if pod["metadata"]["namespace"] == namespace
        for uuid in {d["uuid"] for devices in record_of(pod).values() for d in devices}
    )


def _flat(containers):
    return sorted(
        (name, d["uuid"], d["memoryMiB"], d["compute"], json.dumps(d.get("mig"), sort_keys=True))
        for name, devices in containers.items()
        for d in devices
    )


def books(pods):
    """What the records of live pods add up to, in the shape that `ledger_books` gives."""
    return {key(p): _flat(record_of(p)) for p in pods if is_live(p) and record_of(p)}


def ledger_books(entries):
    """The same, from the `pods` of serve's ledger or of a JSON report."""
    found = {}
    for pod in entries:
        containers = defaultdict(list)
        for device in pod["devices"]:
            containers[device["container"]].append(device)
        if containers:
            found[f"{pod['namespace']}/{pod['name']}"] = _flat(containers)
    return found


def mishanded(pods, gpupods):
    """A sentence for each container that holds something other than its record."""
    by_uid = {pod["metadata"]["uid"]: pod for pod in pods if is_live(pod)}
    found = []
    for gpupod in gpupods:
        pod = by_uid.get(gpupod["spec"]["podUID"])
        for held in gpupod.get("status", {}).get("containers", ()) if pod else ():
            name = held["name"]
            if _flat({name: held["devices"]}) != _flat({name: record_of(pod).get(name, ())}):
                found.append(f"{name} of {key(pod)} holds {held['devices']}")
    return found
