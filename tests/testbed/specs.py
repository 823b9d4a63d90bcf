"""API objects for tests, as plain JSON."""

import secrets

IMAGE = "localhost/busybox:testbed"
SHOW_DEVICES = 'echo "$NVIDIA_VISIBLE_DEVICES/$GPUCTL_MEMORY_MIB"'


def container(name="main", *, gpu=1, memory=None, compute=None, cpu=None, exits=False, **fields):
    """It prints its devices and memory, and then exits or stays. `gpu=None` asks for no GPU."""
    limits = {"gpuctl.io/gpu": gpu, "gpuctl.io/memory": memory, "gpuctl.io/compute": compute}
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", SHOW_DEVICES + ("" if exits else "; exec sleep 100000")],
        "resources": {
            "limits": {key: str(value) for key, value in limits.items() if value is not None},
            "requests": {"cpu": cpu} if cpu else {},
        },
        **fields,
    }


def pod(name, *containers, init=(), namespace="default", annotations=None, labels=None, **more):
    """With no containers, `gpu`, `memory`, `compute` and `cpu` make one. The rest is the spec."""
    limits = {key: more.pop(key) for key in ("gpu", "memory", "compute", "cpu") if key in more}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "annotations": annotations or {},
            "labels": labels or {},
        },
        "spec": {
            "schedulerName": "gpuctl",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "initContainers": list(init),
            "containers": list(containers) or [container(**limits)],
            **more,
        },
    }


def with_claim(pod, name=None):
    """The pod, with the claim that the webhook adds under `handOff: dra`."""
    spec, name = pod["spec"], name or f"gpuctl-{secrets.token_hex(10)}"
    spec["resourceClaims"] = [
        *spec.get("resourceClaims", ()),
        {"name": "gpuctl", "resourceClaimName": name},
    ]
    for each in (*spec.get("initContainers", ()), *spec["containers"]):
        if "gpuctl.io/gpu" in each["resources"]["limits"]:
            each["resources"]["claims"] = [{"name": "gpuctl", "request": each["name"]}]
    return pod


def request(selector=None, *, name="gpu", count=1, **capacity):
    """Of the class `gpuctl.io`. A selector may begin with the name of an attribute."""
    exactly = {"deviceClassName": "gpuctl.io", "count": count}
    if capacity:
        exactly["capacity"] = {"requests": {key: str(each) for key, each in capacity.items()}}
    if selector:
        start = "" if selector.startswith("device.") else 'device.attributes["gpuctl.io"].'
        exactly["selectors"] = [{"cel": {"expression": start + selector}}]
    return {"name": name, "exactly": exactly}


def claim(name, *requests, namespace="default", **more):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"devices": {"requests": list(requests), **more}},
    }


def template(name, *requests, **more):
    made = claim(name, *requests, **more)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def claiming(name, source, *, is_template=True, **written):
    """A pod with no limits, whose container uses that template or claim."""
    entry = {
        "name": "gpu",
        "resourceClaimTemplateName" if is_template else "resourceClaimName": source,
    }
    made = pod(name, gpu=None, resourceClaims=[entry], **written)
    made["spec"]["containers"][0]["resources"]["claims"] = [{"name": "gpu"}]
    return made


def devices(node, count=1, memory_mib=16384, model="Tesla T4"):
    """A GpuNode's `status.devices`."""
    card = {"model": model, "memoryMiB": memory_mib, "healthy": True}
    return [{"uuid": f"GPU-{node}-{index}", "index": index, **card} for index in range(count)]


def node(name, cards, *, cpu="64", labels=None, **spec):
    """A Node as its kubelet and agent would report it."""
    resources = {
        "cpu": cpu,
        "memory": "512Gi",
        "pods": "250",
        "gpuctl.io/gpu": str(32 * len(cards)),
        "gpuctl.io/memory": f"{sum(card['memoryMiB'] for card in cards)}Mi",
        "gpuctl.io/compute": str(100 * len(cards)),
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec,
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def gpunode(name, cards, **status):
    return {
        "apiVersion": "gpuctl.io/v1alpha1",
        "kind": "GpuNode",
        "metadata": {"name": name},
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "devices": cards, **status},
    }


def gpuqueue(name, *quotas, **spec):
    """For the namespace of its name, unless `namespaces` is given."""
    return {
        "apiVersion": "gpuctl.io/v1alpha1",
        "kind": "GpuQueue",
        "metadata": {"name": name},
        "spec": {"namespaces": [name], "quotas": list(quotas), **spec},
    }


def member(group, minimum, **terms):
    """What makes a pod a member, as arguments of `pod`. The terms are `within` and `near`."""
    annotations = {f"gpuctl.io/group-{key}": value for key, value in terms.items()}
    annotations["gpuctl.io/group-min"] = str(minimum)
    return {"labels": {"gpuctl.io/group": group}, "annotations": annotations}


def kubeconfig(server):
    """With no credentials."""
    return {
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {}}],
        "current-context": "c",
    }


def pool(name, **written):
    """An entry of the setting `pools`, for nodes of two of `devices`' cards."""
    machine = {"model": "Tesla T4", "count": 2, "memoryMiB": 16384}
    return {
        "name": name,
        "nodeSelector": {"pool": name},
        "machine": machine,
        "maxNodes": 9,
    } | written
